"""How a task begins under the damped projection: what it rehearses, and the region and directions that it trains."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.hashing import sample
from parsp_mm.methods.method import Lesson
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.model.blocks import Matrix, Slice
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.protection.damped import DampedLayer, DampedUpdate, Directions
from parsp_mm.protection.gains import held_out_gains
from parsp_mm.protection.moments import Moments, upper_blocks
from parsp_mm.protection.neighbours import misplaced_labels, neighbours
from parsp_mm.protection.observing import answer_inputs, observe
from parsp_mm.protection.region import region_slices
from parsp_mm.protection.rehearsal import made_up_rows
from parsp_mm.protection.tiles import Moment

# The length of a step at the default rate, in nats.
STEP = 0.1
# What a squared nat on remembered answers costs, for each unit of stiffness.
PRICE = 0.03
# The share of that price that a correction pays.
CORRECTING = 0.3
# How many times a correction's labels count as old, where they follow general requests.
MISPLACED = 10
DIRECTIONS_PER_ROOT_OF_TARGETS = 4


@dataclass(frozen=True, kw_only=True)
class Damping:
    region_share: float
    is_random: bool
    directions: int
    stiffness: float
    margin: float
    max_disturbance: float
    rehearsed_rows: int
    calibration_rows: int
    default_rate: float

    def begin(self, lesson: Lesson, memory: Moments) -> DampedUpdate:
        backbone, objective = lesson.adapter, lesson.objective
        rows = objective.as_trained(lesson.rows)
        kept = keep_prompts(backbone, () if objective.reaches_prompts else rows)
        with backbone.keeping(kept):
            made_up = self._made_up(lesson, memory)
        keep_prompts(backbone, () if objective.reaches_prompts else made_up, kept)
        some = across_answers(rows, self.calibration_rows, lesson.seed)
        some += sample(lesson.sentences, self.calibration_rows, lesson.seed)
        needed = {part.matrix: part for part in region_slices(backbone, objective.units())}
        outputs = {block.output for block in (*upper_blocks(backbone, memory.layer_share), *objective.blocks())}
        offered = [one for one in memory.matrices(backbone) if one in needed or one in outputs]
        with backbone.keeping(kept):
            inputs = answer_inputs(backbone, offered, some + made_up, memory.positions, lesson.seed)
        found = self._directions(lesson, memory, inputs, offered, some)
        slices = [needed[one] if one in needed and needed[one].axis == 0 else _whole(one) for one in offered]

        def layers(parts: Sequence[Slice]) -> list[DampedLayer]:
            entries = sum(part.shape[0] * len(found[part.matrix.key].old_shares) for part in parts)
            # So that the default rate is the same step on a model of any size.
            unit = STEP / (self.default_rate * math.sqrt(entries))
            return [DampedLayer(part, found[part.matrix.key], memory.sketch(part.matrix.key), unit) for part in parts]

        with backbone.keeping(kept):
            gains = self._gains(lesson, layers(slices), some + made_up)
        best = sorted(range(len(slices)), key=lambda at: -gains[at])[: math.ceil(self.region_share * len(slices))]
        chosen = [part for at, part in enumerate(slices) if at in best or part.matrix in needed]
        price = PRICE * self.stiffness * (CORRECTING if lesson.corrects else 1)
        update = DampedUpdate(layers(chosen), price, math.inf if lesson.corrects else self.max_disturbance)
        blocks = [block for block in backbone.blocks if any(part.matrix is block.output for part in chosen)]
        update.region = {block.key: list(range(block.units)) for block in blocks}
        update.made_up, update.kept_prompts = made_up, kept
        counts = [sum(block.kind == kind for block in blocks) for kind in ("attention", "ffn")]
        notice(f"  region: what the heads of {counts[0]} layers and the neurons of {counts[1]} write")
        return update

    def _made_up(self, lesson: Lesson, memory: Moments) -> list[Encoded]:
        backbone, rows = lesson.adapter, across_answers(lesson.rows, self.calibration_rows, lesson.seed)
        labels, count = memory.prototypes, self.rehearsed_rows
        found = ranks.once(partial(made_up_rows, backbone, labels, rows, count, lesson.seed, corrects=lesson.corrects))
        return found + (ranks.once(partial(neighbours, backbone, rows)) if lesson.corrects else [])

    def _directions(
        self,
        lesson: Lesson,
        memory: Moments,
        inputs: dict[Matrix, torch.Tensor],
        offered: Sequence[Matrix],
        rows: Sequence[Encoded],
    ) -> dict[str, Directions]:
        """The task's own prompts count as old. A change that they feel would reach all that shares a word with them."""
        objective, targets = lesson.objective, sum(len(row.targets) for row in set(lesson.rows))
        rank = min(self.directions, math.ceil(DIRECTIONS_PER_ROOT_OF_TARGETS * math.sqrt(targets)))
        seen, found = observe(lesson.adapter, inputs, offered, rows, lesson.seed), {}
        misplaced, beside = misplaced_labels(lesson.adapter, rows) if lesson.corrects else [], {}
        if misplaced:
            at_labels = answer_inputs(lesson.adapter, offered, misplaced, memory.positions, lesson.seed)
            beside = observe(lesson.adapter, at_labels, offered, misplaced, lesson.seed)
        for matrix in list(seen):
            own = seen.pop(matrix)
            new, held = [own.answers], [own.shared]
            held += [beside.pop(matrix).answers * MISPLACED**0.5] if misplaced else []
            (new if objective.reaches_prompts else held).append(own.prompts)
            device = matrix.weight.algebra_device
            old = memory.moment(matrix, "inputs") + Moment.of(torch.cat(held).to(device))
            felt = [memory.moment(matrix, "gradients"), Moment.of(own.gradients.to(device))]
            found[matrix.key] = Directions.find(torch.cat(new), old, felt, rank, lesson.seed)
        return ranks.gather_layers(found)

    def _gains(self, lesson: Lesson, layers: Sequence[DampedLayer], rows: Sequence[Encoded]) -> list[float]:
        if self.is_random or self.region_share == 1:
            return [random.Random(lesson.seed + at).random() for at in range(len(layers))]
        return ranks.once(partial(held_out_gains, lesson.objective, layers, rows, self.margin, lesson.seed))


def _whole(matrix: Matrix) -> Slice:
    return Slice(matrix, 1, torch.arange(matrix.columns))
