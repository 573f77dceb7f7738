"""Choose the units that a task may change: layers first, then units within them, up to a budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, zip_longest

import torch
from torch import Tensor

from parsp_mm.console import notice, progress
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Block, Slice
from parsp_mm.protection.attribution import Attribution

Region = Mapping[str, list[int]]
"""Block key -> its selected units."""

Ranker = Callable[[Block, int], list[int]]
"""A block's units, best first, given about how many will be taken."""

# The screen misplaces only units near the cut; this many on either side of it are scored exactly.
RESCORED_SHARE = 0.05
RESCORED_AT_LEAST = 8
# A region in the lowest layers fills about half of them, which leaves attribution a choice of units.
ROOM = 1.8


def united(regions: Sequence[Region]) -> Region:
    keys = dict.fromkeys(key for region in regions for key in region)
    return {key: sorted({unit for region in regions for unit in region.get(key, ())}) for key in keys}


def region_slices(backbone: Backbone, region: Region) -> list[Slice]:
    return [part for block in backbone.places if block.key in region for part in block.slices(region[block.key])]


def region_size(backbone: Backbone, region: Region) -> int:
    return sum(math.prod(part.shape) for part in region_slices(backbone, region))


def counted(region: Region) -> str:
    neurons, heads = (sum(len(region[key]) for key in region if key.endswith(kind)) for kind in ("ffn", "attention"))
    return f"{neurons} neurons and {heads} heads"


def attributed_region(
    backbone: Backbone,
    attribution: Attribution,
    sparsity: float,
    *,
    exact: bool,
    depth_cost: float = 0.0,
    floor: int = 0,
    lowest: bool = False,
    within: Sequence[Block] = (),
) -> Region:
    scores = {
        block: attribution.exact(block, range(block.units)) if exact else attribution.screen(block)
        for block in progress(within or backbone.blocks, "scoring layers")
    }
    require(
        all(bool(score.isfinite().all()) for score in scores.values()),
        "attribution gave scores that are not finite: the model's activations overflow on these rows",
    )

    def rank(block: Block, count: int) -> list[int]:
        order = _best_first(scores[block])
        if exact or count >= block.units:
            return order
        margin = max(RESCORED_AT_LEAST, math.ceil(RESCORED_SHARE * count))
        band = slice(max(0, count - margin), count + margin)
        near = order[band]
        order[band] = [near[place] for place in _best_first(attribution.exact(block, near))]
        return order

    totals = {block: float(score.sum()) for block, score in scores.items()}
    return select(backbone, totals, rank, sparsity, depth_cost, floor, lowest)


def random_region(backbone: Backbone, sparsity: float, seed: int) -> Region:
    generator = torch.Generator().manual_seed(seed)
    scores = {block: float(torch.rand((), generator=generator)) for block in backbone.blocks}
    return select(
        backbone, scores, lambda block, _: torch.randperm(block.units, generator=generator).tolist(), sparsity
    )


def select(
    backbone: Backbone,
    block_scores: Mapping[Block, float],
    rank: Ranker,
    sparsity: float,
    depth_cost: float = 0.0,
    floor: int = 0,
    lowest: bool = False,
) -> Region:
    """Attention gets its share of the budget in whole heads; neurons, which are far smaller, fill the rest.

    Only blocks with a score are taken, and no layer below the floor. A `depth_cost` finds a floor of its own.
    `lowest` overrules scores and floor.
    """
    budget = int(sparsity * backbone.size)
    share = min(1.0, budget / sum(block.size for block in backbone.blocks))
    heads, neurons = ([block for block in backbone.blocks if block.kind == kind] for kind in ("attention", "ffn"))
    floor = _lowest_layer(backbone, (heads, neurons), block_scores, share, depth_cost) if depth_cost else floor
    region: Region = {}
    for kind in (heads, neurons):
        left = budget - region_size(backbone, region)
        allowance = left if kind is neurons else min(left, round(share * sum(block.size for block in kind)))
        blocks = [block for block in kind if block in block_scores]
        if lowest:
            layers = blocks[: bisect_left(list(accumulate(block.size for block in blocks)), ROOM * allowance) + 1]
        else:
            layers = _choose_layers(kind, block_scores, allowance, share, backbone.is_tied, floor)
        region = {**region, **_fill(layers, rank, allowance)}
    require(bool(region), f"sparsity {sparsity:g} is too small for even one neuron of this model; raise it")
    if (met := region_size(backbone, region) / backbone.size) < 0.9 * sparsity:
        notice(f"The units that this model offers fill {met:.2%} of its layers, not the {sparsity:.2%} allowed.")
    return region


def _lowest_layer(
    backbone: Backbone, kinds: Sequence[Sequence[Block]], scores: Mapping[Block, float], share: float, depth_cost: float
) -> int:
    """The floor with the best share of the score kept, less `depth_cost` times the share of layers above it."""
    allowances = [round(share * sum(block.size for block in blocks)) for blocks in kinds]

    def chosen(floor: int) -> list[list[Block]]:
        pairs = zip(kinds, allowances, strict=True)
        return [
            _choose_layers(blocks, scores, allowance, share, backbone.is_tied, floor) for blocks, allowance in pairs
        ]

    def score(choice: list[list[Block]]) -> float:
        return sum(max(0.0, scores[block]) for blocks in choice for block in blocks)

    layers = len(backbone.layouts)
    choices = [chosen(floor) for floor in range(layers)]
    worth = {
        floor: score(choice) / (score(choices[0]) or 1.0) - depth_cost * (layers - floor) / layers
        for floor, choice in enumerate(choices)
        # With fewer layers, the budget might not be met.
        if all(len(some) >= len(usual) for some, usual in zip(choice, choices[0], strict=True))
    }
    return max(worth, key=worth.__getitem__)


def _choose_layers(
    blocks: Sequence[Block], scores: Mapping[Block, float], allowance: int, share: float, is_tied: bool, floor: int
) -> list[Block]:
    def passed_over(block: Block) -> tuple[bool, bool]:
        # Under tied embeddings the lens reads the input token off layer 0, which inflates its score many times.
        return is_tied and block.layer == 0, scores[block] < 0

    # The square root makes the share of layers and the share of units within them equal.
    wanted = round(math.sqrt(share) * len(blocks))
    chosen: list[Block] = []
    above = [block for block in blocks if block.layer >= floor and block in scores]
    for block in sorted(above, key=lambda block: (*passed_over(block), -scores[block])):
        has_room = sum(other.size for other in chosen) >= allowance
        if has_room and (len(chosen) >= wanted or any(passed_over(block))):
            break
        chosen.append(block)
    return chosen


def _fill(layers: Sequence[Block], rank: Ranker, allowance: int) -> Region:
    """Take units from the layers in turn, so that each slice is wide enough to have a null space."""
    capacity = sum(block.size for block in layers)
    orders = [rank(block, math.ceil(block.units * allowance / capacity)) for block in layers]
    taken: dict[Block, set[int]] = {block: set() for block in layers}
    for round_of_units in zip_longest(*orders):
        before = allowance
        for block, unit in zip(layers, round_of_units, strict=True):
            if unit is not None and (cost := _added_entries(block, taken[block], unit)) <= allowance:
                taken[block].add(unit)
                allowance -= cost
        if allowance == before:
            break
    return {block.key: sorted(units) for block, units in taken.items() if units}


def _added_entries(block: Block, taken: set[int], unit: int) -> int:
    entries = block.output.rows * block.unit_width
    for feed in block.feeds:
        size = block.group_size(feed)
        first = unit - unit % size
        if all(other == unit or other in taken for other in range(first, first + size)):
            entries += feed.rows.shape[1] * feed.matrix.columns
    return entries


def _best_first(scores: Tensor) -> list[int]:
    return scores.argsort(descending=True, stable=True).tolist()
