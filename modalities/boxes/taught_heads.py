"""The heads that a task with boxes teaches through their attention. They join its region without attribution."""

import torch
from torch import Tensor

from parsp_mm.data.media.coverage import CoverageMap
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Block, Matrix
from parsp_mm.protection.region import Region, region_size

LOOKING_DEPTHS = (0.4, 0.54, 0.67)
# A map's digit needs only its own token, which the upper layers can fetch and judge.
MAPPING_DEPTHS = (0.67, 0.74, 0.8)
# Matching is a new skill for a head's queries and keys. At the rate that suits the other weights, they do not gain it.
MATCHING_GAIN = 25.0


def writes_maps(backbone: Backbone) -> bool:
    return isinstance(getattr(backbone, "grounding", None), CoverageMap)


def looking_heads(backbone: Backbone) -> dict[Block, list[int]]:
    """Those that are taught where to look: in a few layers, a group that has its keys to itself."""
    blocks = [block for block in backbone.blocks if block.kind == "attention" and block.feeds]
    depths = MAPPING_DEPTHS if writes_maps(backbone) else LOOKING_DEPTHS
    chosen = [blocks[int(depth * len(blocks))] for depth in depths] if blocks else []
    return {block: list(range(max(map(block.group_size, block.feeds)))) for block in chosen}


def matching_heads(backbone: Backbone) -> dict[Block, list[int]]:
    """Those that are taught what a phrase names: a group just above the lowest that fetch a map's tokens."""
    if not (writes_maps(backbone) and (looking := looking_heads(backbone))):
        return {}
    lowest, heads = next(iter(looking.items()))
    above = [block for block in backbone.blocks if block.kind == "attention" and block.layer > lowest.layer]
    return {block: list(range(block.units))[-len(heads) :] for block in above[:1] if block not in looking}


def matching_rows(block: Block, heads: list[int]) -> list[tuple[Matrix, Tensor]]:
    """For those heads' queries and then their keys: the matrix, and its rows."""
    return [
        (feed.matrix, feed.rows[[head // block.group_size(feed) for head in heads]].flatten())
        for feed in block.feeds[:2]
    ]


def matching_gains(backbone: Backbone) -> dict[str, Tensor]:
    """By matrix, how much faster each of its rows learns."""
    gains: dict[str, Tensor] = {}
    for block, heads in matching_heads(backbone).items():
        for matrix, rows in matching_rows(block, heads):
            gains.setdefault(matrix.key, torch.ones(matrix.rows))[rows] = MATCHING_GAIN
    return gains


def taught_region(backbone: Backbone, share: float) -> Region:
    """The looking heads and then the matching ones, as far as they fit in that share of the layers' weights."""
    region: Region = {}
    for taught in (looking_heads, matching_heads):
        wider = {**region, **{block.key: heads for block, heads in taught(backbone).items()}}
        if region_size(backbone, wider) / backbone.size > share:
            break
        region = wider
    return region
