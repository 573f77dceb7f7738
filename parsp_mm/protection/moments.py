"""The damped projection's memory: for each upper layer, the weighted second moment of what its units did."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.model.blocks import Block
from parsp_mm.model.tracing import Trace
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.labels import averaging, contested, steps_of
from parsp_mm.protection.memory import Memory, fold
from parsp_mm.protection.sensitivity import KEPT_DIRECTIONS, Steering, felt_directions
from parsp_mm.protection.updates import seeded

# A moment is square in its width.
MOST_CHANNELS = 4096
SKETCHES = 8
# The least share of the layers in a wide region.
WIDE_SHARE = 0.5

ENERGY = {"deciding": 3.0, "answer": 2.0, "prompt": 0.5, "shared": 2.0}
"""Of one task, by kind of position: where answers part ways, the rest of them, prompts, and their common start."""
GENERAL_ENERGY = {"deciding": 1.0, "answer": 6.0, "prompt": 1.0, "shared": 30.0}
NEIGHBOUR_ENERGY = {"deciding": 50.0, "answer": 10.0}
# Of the old labels' means, at each place where a new label parts from them.
CONTESTED_ENERGY = 20.0
# The energy that every direction has between them, for what no sample has shown.
RIDGE = 0.15
# Taking drift back: how many times general answers count for that, and the rank of what is taken.
UNDOING_WEIGHT, UNDOING_RANK = 4.0, 32


def upper_blocks(backbone: Backbone, share: float, *, wide: bool = False) -> list[Block]:
    """The FFN of each upper layer, or its attention where it offers no neurons. A wide region has both."""
    layouts = [layout for layout in backbone.layouts if layout.blocks]
    upper = layouts[-max(1, round(max(share, WIDE_SHARE * wide) * len(layouts))) :]
    return [block for layout in upper for block in (layout.blocks if wide else layout.blocks[-1:])]


def units_of(block: Block) -> list[int]:
    count = min(block.units, max(1, MOST_CHANNELS // block.unit_width))
    return [unit * block.units // count for unit in range(count)]


def columns_of(block: Block) -> Tensor:
    """Of its output matrix: those that are remembered and trained."""
    return block.columns_of(units_of(block))


def offered_columns(blocks: Sequence[Block]) -> dict[str, Tensor]:
    return {block.output.key: columns_of(block) for block in blocks}


def kinds_of_positions(rows: Sequence[Encoded]) -> list[list[str]]:
    common = common_start(row.prompt[:-1] for row in rows) if len(rows) > 1 else 1
    begun = Counter(row.targets[:length] for row in rows for length in range(min(len(row.targets), 32) + 1))
    kinds = []
    for row in rows:
        own = ["shared" if at < common else "prompt" for at in range(row.length)]
        for number, at in enumerate(row.predicting):
            parts_ways = number < 32 and begun[row.targets[: number + 1]] < 0.9 * begun[row.targets[:number]]
            own[at] = "deciding" if parts_ways or not row.trained[at] else "answer"
        kinds.append(own)
    return kinds


@dataclass(frozen=True)
class Activity:
    """A block's channels at sampled positions, each scaled to unit length."""

    keys: dict[str, Tensor]
    """By kind of position."""
    scale: float
    """A change of this size in the weights adds a vector as long as the residual stream is."""
    places: list[tuple[int, int]]
    """The row and position of each key, kind after kind."""
    device: torch.device
    """The keys wait on the host, and are worked on here, one block at a time."""

    def weighted(self, energy: Mapping[str, float]) -> Tensor:
        kinds = [(energy[kind], keys.to(self.device)) for kind, keys in self.keys.items() if kind in energy]
        return torch.cat([keys * math.sqrt(share / len(keys)) for share, keys in kinds])


def observe(
    backbone: Backbone, blocks: Sequence[Block], rows: Sequence[Encoded], positions: int | None, seed: int
) -> dict[Block, Activity]:
    """At most `positions` of each kind."""
    places: dict[str, list[tuple[int, int]]] = {}
    for index, kinds in enumerate(kinds_of_positions(rows)):
        for at, kind in enumerate(kinds):
            if kind != "shared" or index == 0:
                places.setdefault(kind, []).append((index, at))
    wanted: list[dict[int, str]] = [{} for _ in rows]
    for kind, some in places.items():
        for index, at in some[:1] + random.Random(seed).sample(some[1:], min(len(some), positions or len(some)) - 1):
            wanted[index][at] = kind
    passes = [used for group in backbone.passes(rows) if (used := [index for index in group if wanted[index]])]
    order = [((index, at), kind) for group in passes for index in group for at, kind in wanted[index].items()]
    columns = {block.output.module: columns_of(block) for block in blocks}
    found = Trace(len(order), columns=columns, lengths_only=True)
    inputs = [module for block in blocks for module in (block.output.module, block.residual)]
    outputs = [module for block in blocks if block.post_norm for module in (block.output.module, block.post_norm)]
    for group in progress(passes, "observing"):
        with backbone.batch([rows[index] for index in group]) as batch:
            found.record(backbone, batch, batch.locate([list(wanted[index]) for index in group]), inputs, outputs)
    members = {kind: torch.tensor([own == kind for _, own in order]) for kind in places}
    by_kind = [place for kind in places for place, own in order if own == kind]

    def length(states: Tensor) -> float:
        return max(float(states.norm(dim=1).median()), 1e-12)

    activities = {}
    for block in blocks:
        keys = found.inputs.pop(block.output.module)
        require(bool(keys.isfinite().all()), f"the activations in layer {block.layer} are not finite; lower the rate")
        gain = (
            length(found.outputs[block.post_norm]) / length(found.outputs[block.output.module])
            if block.post_norm
            else 1
        )
        scale = length(found.inputs[block.residual]) / (length(keys) * gain * block.multiplier)
        units = {kind: normalize(keys[own], dim=1) for kind, own in members.items()}
        activities[block] = Activity(units, scale, by_kind, block.output.weight.algebra_device)
    return activities


@dataclass(frozen=True)
class Directions:
    vectors: Tensor
    """[rank, channels]"""
    gains: Tensor
    """For each, the new task's energy along it over the old tasks'."""


@dataclass(frozen=True, kw_only=True)
class Moments(Memory):
    """An input's parts: `moment` [channels, channels], `scale`, `sketch` [channels, tasks, sketches], which holds
    random signed sums of each task's answer positions, and the `steps` of labels with their `means` [steps, channels].
    `felt` [width, directions] is a factor of the second moment of the gradients at the block's output.
    """

    layer_share: float
    is_wide: bool = False
    """Whether a later task may train the wide region. Every task is then remembered in all of it."""
    holds_outputs: bool = False
    """Whether it keeps `felt`."""
    is_general: bool = False
    """Whether the rows to remember stand for all that the base model can do."""

    def blocks(self, backbone: Backbone) -> list[Block]:
        return upper_blocks(backbone, self.layer_share, wide=self.is_wide)

    def remember(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Self:
        energy = GENERAL_ENERGY if self.is_general else ENERGY
        # General text fills every direction, so it takes many more positions than there are channels.
        positions = self.positions and self.positions * (8 if self.is_general else 1)
        # A row that is repeated needs no more protection than any other.
        rows = sample(list(dict.fromkeys(rows)), self.rows, seed)
        # First, so that its pass does not run beside the observed activations.
        tensors = self._with_felt(backbone, rows, seed) if self.holds_outputs else {}
        seen = observe(backbone, ranks.share_of_layers(self.blocks(backbone)), rows, positions, seed)
        for block, activity in seen.items():
            source, keys = block.output.source, activity.weighted(energy)
            answers = activity.weighted({kind: energy[kind] for kind in ("deciding", "answer")})
            generator = torch.Generator().manual_seed(derive_seed(seed, source))
            signs = torch.randn(len(answers), SKETCHES, generator=generator).sign()
            sketch = (answers.T @ signs.to(answers.device) / answers.norm()).cpu()
            earlier = self.tensors.get(f"{source}.sketch", torch.zeros(len(sketch), 0, SKETCHES))
            tensors[f"{source}.sketch"] = torch.cat([earlier, sketch[:, None]], dim=1)
            tensors[f"{source}.moment"] = (keys.T @ keys).cpu() + self.tensors.get(f"{source}.moment", 0)
            tensors[f"{source}.scale"] = self.tensors.get(f"{source}.scale", torch.tensor(activity.scale))
            steps, weights = averaging(rows, activity.places)
            means = normalize(weights @ torch.cat(list(activity.keys.values())), dim=1).half()
            for name, new in {f"{source}.steps": steps, f"{source}.means": means}.items():
                tensors[name] = torch.cat([self.tensors.get(name, new[:0]), new])
        return self._with_shares(tensors)

    def _with_felt(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> dict[str, Tensor]:
        # Sharded ranks must all make the same backward pass, so each probes every block.
        felt, tensors = felt_directions(backbone, self.blocks(backbone), rows, seed), {}
        for block in ranks.share_of_layers(list(felt)):
            name, device = f"{block.output.source}.felt", block.output.weight.algebra_device
            earlier = self.tensors.get(name, torch.zeros(block.output.rows, 0))
            tensors[name] = fold(earlier.to(device), felt[block].to(device), KEPT_DIRECTIONS).cpu().contiguous()
        return tensors

    @property
    def label_steps(self) -> Tensor:
        """Every input has the same ones."""
        return next((one for name, one in self.tensors.items() if name.endswith(".steps")), torch.zeros(0, 2))

    def steering(self, source: str) -> Steering | None:
        if (factor := self.tensors.get(f"{source}.felt")) is None:
            return None
        return Steering.away_from(factor, tasks=self.tensors[f"{source}.sketch"].shape[1])

    def stored_bytes(self, widths: Collection[int]) -> int:
        return sum(4 * width**2 for width in widths)

    def felt_bytes(self, backbone: Backbone) -> int:
        widths = [block.output.rows for block in self.blocks(backbone) if self.holds_outputs]
        return sum(4 * width * min(width, KEPT_DIRECTIONS) for width in widths)

    def added_bytes(self, widths: Collection[int], rows: Sequence[Encoded]) -> int:
        """About what a task of these rows adds to that: its sketches, and its labels' means."""
        rows = sample(list(dict.fromkeys(rows)), self.rows, 0)
        steps, _ = averaging(rows, [(index, at) for index, row in enumerate(rows) for at in steps_of(row)])
        return sum(widths) * (4 * SKETCHES + 2 * len(steps))

    def directions(
        self,
        source: str,
        activity: Activity,
        rank: int,
        seed: int,
        beside: Activity | None = None,
        taught: Sequence[Encoded] = (),
    ) -> Directions:
        """Where the task's answers are strongest against all that must not move: generalised eigenvectors.

        The task's own prompts count as old. A change that they feel reaches every row that shares a word with them.
        So do the answers of the rows `beside` it, and once more the old labels that begin as those of `taught` do.
        """
        answers = activity.weighted({"deciding": ENERGY["deciding"], "answer": ENERGY["answer"]})
        held = {"prompt": ENERGY["prompt"], "shared": len(activity.keys.get("shared", ()))}
        prompts = activity.weighted(held) if held.keys() & activity.keys.keys() else answers[:0]
        if beside:
            prompts = torch.cat([prompts, beside.weighted(NEIGHBOUR_ENERGY)])
        if (steps := self.tensors.get(f"{source}.steps")) is not None:
            energies = CONTESTED_ENERGY * contested(steps, taught)
            means = self.tensors[f"{source}.means"][energies > 0].float() * energies[energies > 0, None].sqrt()
            prompts = torch.cat([prompts, means.to(activity.device)])
        old = prompts.T @ prompts + self.tensors.get(f"{source}.moment", torch.zeros(())).to(activity.device)
        old.diagonal().add_(RIDGE / len(old))
        root = torch.linalg.cholesky(old.double()).float()
        whitened = torch.linalg.solve_triangular(root, answers.T, upper=False)
        with seeded(seed, activity.device):
            left, values, _ = torch.svd_lowrank(whitened, min(rank + 16, *whitened.shape), niter=2)
        vectors = torch.linalg.solve_triangular(root.T, left[:, :rank], upper=True).T
        return Directions(vectors.contiguous().cpu(), values[:rank].square().cpu())

    def undoing(self, key: str, change: Tensor, general: "Moments") -> Delta:
        """The `H` that minimises the energy of `change + H` on general answers, plus that of `H` on all remembered.

        It is worked out on the change's device.
        """
        name = f"{key.rpartition('.')[0]}.moment"
        wanted = UNDOING_WEIGHT * general.tensors[name].to(change.device)
        held = self.tensors[name].to(change.device) + wanted
        held.diagonal().add_(RIDGE / len(held))
        whole = -torch.linalg.solve(held, wanted @ change.T).T
        left = torch.linalg.eigh(whole @ wanted @ whole.T).eigenvectors[:, -UNDOING_RANK:].contiguous()
        return Delta(left=left.cpu(), values=(left.T @ whole).cpu())

    def general_inputs(self, source: str) -> Tensor:
        """The sketch of what was remembered first. The norm of a change's product with it is its disturbance."""
        return self.tensors[f"{source}.sketch"][:, 0] / self.tensors[f"{source}.scale"] / math.sqrt(SKETCHES)

    def disturbance(self, deltas: Mapping[str, Delta]) -> list[float]:
        """For each task remembered, how far the deltas move the residual stream at its answers, against its length."""
        moved = []
        for key, delta in deltas.items():
            source = key.rpartition(".")[0]
            if (sketch := self.tensors.get(f"{source}.sketch")) is not None:
                change = delta.times(sketch.flatten(1)) / self.tensors[f"{source}.scale"]
                moved.append(change.unflatten(1, sketch.shape[1:]).square().sum(dim=0).mean(dim=1))
        return torch.stack(moved).sum(dim=0).sqrt().tolist() if moved else []
