"""The damped projection's memory: for each matrix, the second moments of its inputs and of its outputs' gradients."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block, Matrix
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.losses import answered
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.objectives import matrices_of_objectives, objective_for, readers
from parsp_mm.protection.observing import POSITIONS_PER_PASS, Activity, answer_inputs, observe
from parsp_mm.protection.prototypes import FEWEST_ROWS, Prototype, by_label, prototype_of
from parsp_mm.protection.subspaces import Basis
from parsp_mm.protection.tiles import Moment, stored_bytes

SKETCHES = 4
# General text fills every direction, as what is learned by heart does, so it takes many more positions than a skill.
GENERAL_SAMPLES = 8
# A pass holds only a few pictures, and the hard filter must know what their tokens use.
PASSES_OVER_MEDIA = 4
LABEL = "label-"
ROWS_TO_RECHECK = 4

Part = Literal["inputs", "gradients"]


def upper_blocks(backbone: Backbone, share: float) -> list[Block]:
    layouts = [layout for layout in backbone.layouts if layout.blocks]
    return [block for layout in layouts[-max(1, round(share * len(layouts))) :] for block in layout.blocks]


@dataclass(frozen=True, kw_only=True)
class Moments(Memory):
    """A matrix's parts: its packed `inputs` and `gradients` with their units, and `sketch` [columns, steps, sketches],
    which holds random signed sums of each step's answers. The parts of `label-<n>` are those of a prototype.
    """

    layer_share: float
    keeps_labels: bool = True
    is_general: bool = False

    def matrices(self, backbone: Backbone) -> list[Matrix]:
        """Those that a task may train. Where something is remembered, they are those in which it is."""
        offered = [block.output for block in upper_blocks(backbone, self.layer_share)]
        offered += matrices_of_objectives(backbone)
        return [one for one in dict.fromkeys(offered) if not self.tensors or f"{one.key}.inputs" in self.tensors]

    def moment(self, matrix: Matrix, part: Part) -> Moment:
        name, device = f"{matrix.key}.{part}", matrix.weight.algebra_device
        if name not in self.tensors:
            return Moment.of(torch.zeros(1, matrix.columns if part == "inputs" else matrix.rows, device=device))
        return Moment.unpacked(self.tensors[name], self.tensors[f"{name}_unit"], device)

    def basis(self, backbone: Backbone, source: str, columns: Tensor | None, rank: int, max_share: float) -> Basis:
        """The hard filter: the strongest old directions of an input, or of some columns of it."""
        matrix = readers(backbone.blocks)[source]
        require(f"{matrix.key}.inputs" in self.tensors, f"nothing is remembered for '{source}', so it is not protected")
        seen = torch.arange(matrix.columns) if columns is None else columns
        energies, vectors = torch.linalg.eigh(self.moment(matrix, "inputs").between(seen))
        used = min(rank, int(max_share * len(seen)))
        shares = (energies / energies.sum()).flip(0)[:used].float().cpu()
        return Basis(vectors.flip(1)[:, :used].float().contiguous().cpu(), used < rank, shares)

    def remember(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Self:
        # A row that is repeated needs no more protection than any other.
        rows = list(dict.fromkeys(rows))
        # Of general rows, each modality counts as much as a task does.
        kinds: dict[tuple[str, ...], list[Encoded]] = defaultdict(list)
        for row in rows:
            kinds[tuple(span.medium.kind for span in row.media if self.is_general)].append(row)
        tensors: dict[str, Tensor] = {}
        for found in zip(*(self._observed(backbone, own, seed) for own in kinds.values()), strict=True):
            tensors |= self._added(found[0][0], Activity.joined([activity for _, activity in found]), seed)
        labels = by_label(rows) if self.keeps_labels and not self.is_general else []
        learned = [prototype_of(backbone, sample(own, self.rows, seed)) for own in labels if self.rows >= FEWEST_ROWS]
        return self._with_shares(tensors).with_prototypes([*self.prototypes, *learned])

    def _observed(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Iterator[tuple[Matrix, Activity]]:
        samples = GENERAL_SAMPLES if self.is_general or any(row.subject or row.is_made_up for row in rows) else 1
        matrices, some = self.matrices(backbone), sample(rows, self.rows * samples, seed)
        inputs = answer_inputs(backbone, matrices, some, self.positions and self.positions * samples, seed)
        passes = PASSES_OVER_MEDIA if any(row.media for row in some) else samples
        return observe(backbone, inputs, matrices, some, seed, passes)

    def _added(self, matrix: Matrix, activity: Activity, seed: int) -> dict[str, Tensor]:
        inputs = torch.cat([activity.answers, activity.prompts, activity.shared])
        gradients = activity.gradients * math.sqrt(GENERAL_SAMPLES if self.is_general else 1)
        sides: dict[Part, Tensor] = {"inputs": inputs, "gradients": gradients}
        parts: dict[str, Tensor] = {}
        for part, vectors in sides.items():
            total = self.moment(matrix, part) + Moment.of(vectors)
            parts[part], parts[f"{part}_unit"] = total.packed()
        generator = torch.Generator().manual_seed(derive_seed(seed, matrix.key))
        signs = torch.randn(len(activity.answers), SKETCHES, generator=generator).sign().to(inputs.device)
        sketch = (activity.answers.T @ signs / math.sqrt(SKETCHES * matrix.rows)).bfloat16()[:, None].cpu()
        earlier = self.tensors.get(f"{matrix.key}.sketch", sketch[:, :0])
        parts["sketch"] = torch.cat([earlier, sketch.to(earlier)], dim=1)
        return {f"{matrix.key}.{name}": tensor for name, tensor in parts.items()}

    def before_step(self, backbone: Backbone, rows: Sequence[Encoded], task: Task) -> KeptPrompts | None:
        objective = objective_for(backbone, rows, task.objective)
        return None if objective.blocks() else keep_prompts(backbone, objective.as_trained(rows))

    def rows_for(self, backbone: Backbone, rows: Sequence[Encoded], task: Task) -> Sequence[Encoded]:
        return objective_for(backbone, rows, task.objective).as_remembered(rows)

    def as_general(self) -> Self:
        return replace(self, is_general=True)

    def corrected(self, backbone: Backbone, seed: int) -> Self:
        """Without the labels that the model no longer gives to their made-up rows."""
        generator, labels = random.Random(seed), self.prototypes
        rows = [label.made_up(generator) for label in labels for _ in range(ROWS_TO_RECHECK)]
        with backbone.keeping(None):
            given = ranks.once(lambda: answered(backbone, rows)).view(-1, ROWS_TO_RECHECK)
        return self.with_prototypes([one for one, own in zip(labels, given, strict=True) if own.any()])

    @property
    def prototypes(self) -> list[Prototype]:
        parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in filter(lambda name: name.startswith(LABEL), self.tensors):
            number, _, part = name.removeprefix(LABEL).partition(".")
            parts[int(number)][part] = self.tensors[name]
        return [Prototype.from_tensors(parts[number]) for number in sorted(parts)]

    def with_prototypes(self, prototypes: Sequence[Prototype]) -> Self:
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(LABEL)}
        for number, prototype in enumerate(prototypes):
            tensors |= {f"{LABEL}{number}.{part}": tensor for part, tensor in prototype.to_tensors().items()}
        return replace(self, tensors=tensors)

    def stored_bytes(self, backbone: Backbone) -> int:
        return sum(stored_bytes(matrix.columns) + stored_bytes(matrix.rows) for matrix in self.matrices(backbone))

    def traced_bytes(self, backbone: Backbone) -> int:
        positions = GENERAL_SAMPLES * ((self.positions or 0) + POSITIONS_PER_PASS // 2)
        return 4 * positions * sum(matrix.columns for matrix in self.matrices(backbone))

    def sketch(self, key: str) -> Tensor | None:
        """The norm of a change's product with a step's part of it is how far that step is disturbed."""
        return None if (found := self.tensors.get(f"{key}.sketch")) is None else found.float()

    def disturbance(self, deltas: Mapping[str, Delta]) -> list[float]:
        moved = []
        for key, delta in deltas.items():
            if (sketch := self.sketch(key)) is not None:
                read = sketch if delta.columns is None else sketch[delta.columns]
                moved.append(delta.times(read.flatten(1)).unflatten(1, sketch.shape[1:]).square().sum(dim=(0, 2)))
        return torch.stack(moved).sum(dim=0).sqrt().tolist() if moved else []
