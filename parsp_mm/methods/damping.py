"""How a task begins under the damped projection: what it rehearses, and the region and directions that it trains."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.hashing import derive_seed, sample
from parsp_mm.methods.method import Lesson
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.model.blocks import Block, Matrix, Slice
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.protection.damped import DampedLayer, DampedUpdate, Directions, gains
from parsp_mm.protection.inherited import inherited_rows
from parsp_mm.protection.moments import Moments, upper_blocks
from parsp_mm.protection.neighbours import amended_sentences, misplaced_labels, neighbours
from parsp_mm.protection.observing import answer_inputs, observe
from parsp_mm.protection.region import Region, counted
from parsp_mm.protection.rehearsal import made_up_rows
from parsp_mm.protection.tiles import Moment
from parsp_mm.protection.variants import Variants

# The length of a step at the default rate, in nats.
STEP = 0.1
# What a squared nat on remembered answers costs, for each unit of stiffness.
PRICE = 0.03
# The share of that price that a correction pays.
CORRECTING = 0.3
# How many times as much as a task's own inputs it must leave those that resemble them.
HELD = 5
# The tokens that all rows begin with move every answer together, and attention rests on them.
SHARED = 30
DIRECTIONS_PER_ROOT_OF_TARGETS = 4
# A skill learns more slowly in directions of less gain. They serve to learn rows by heart, and disturb most.
FULL_GAIN = 20


@dataclass(frozen=True, kw_only=True)
class Damping:
    region_share: float
    is_random: bool
    directions: int
    stiffness: float
    max_disturbance: float
    rehearsed_rows: int
    calibration_rows: int
    default_rate: float

    def begin(self, lesson: Lesson, memory: Moments) -> DampedUpdate:
        backbone, objective = lesson.adapter, lesson.objective
        rows = objective.as_trained(lesson.rows)
        # What is written at a subject changes the rest of its prompt.
        kept = None if any(row.subject for row in rows) else lesson.kept_prompts or keep_prompts(backbone, rows)
        variants, generator = self.variants(lesson, memory), random.Random(derive_seed(lesson.seed, "variants"))
        with backbone.keeping(kept):
            made_up = self.made_up(lesson, memory, variants) + ranks.once(partial(objective.made_up, rows, lesson.seed))
        # Each costs a pass over its prompt, so they are drawn once.
        varied = across_answers(list(filter(variants.can_vary, rows)), self.rehearsed_rows, lesson.seed)
        made_up += [variants.of(backbone, row, generator) for row in varied]
        if kept:
            keep_prompts(backbone, made_up, kept)
        some = across_answers(rows, self.calibration_rows, lesson.seed)
        some += sample(lesson.sentences, self.calibration_rows, lesson.seed)
        some += sample([row for row in made_up if row.subject], self.calibration_rows, lesson.seed)
        remembered = set(memory.matrices(backbone))
        blocks = objective.blocks() or upper_blocks(backbone, memory.layer_share)
        blocks = [block for block in blocks if block.output in remembered]
        offered, read = [block.output for block in blocks], some + made_up if kept else some
        with backbone.keeping(kept):
            inputs = answer_inputs(backbone, offered, read, memory.positions, lesson.seed)
        region, found = self._directions(lesson, memory, inputs, blocks, some)
        entries = sum(one.rows * len(found[one.key].old_shares) for one in offered)
        # So that the default rate is the same step on a model of any size.
        unit = STEP / (self.default_rate * math.sqrt(entries))
        layers = [DampedLayer(_whole(one), found[one.key], memory.sketch(one.key), unit) for one in offered]
        price = PRICE * self.stiffness * (CORRECTING if lesson.corrects else 1)
        update = DampedUpdate(layers, price, math.inf if lesson.corrects else self.max_disturbance)
        update.region, update.made_up, update.kept_prompts = region, made_up, kept
        notice(f"  region: what {counted(region)} write")
        return update

    def variants(self, lesson: Lesson, memory: Moments) -> Variants:
        rows = across_answers(lesson.rows, self.calibration_rows, lesson.seed) if self.rehearsed_rows else []
        return ranks.once(partial(Variants.find, lesson.adapter, rows, memory.prototypes))

    def made_up(self, lesson: Lesson, memory: Moments, variants: Variants) -> list[Encoded]:
        backbone, rows = lesson.adapter, across_answers(lesson.rows, self.calibration_rows, lesson.seed)
        labels, count = memory.prototypes, self.rehearsed_rows
        draw = partial(made_up_rows, corrects=lesson.corrects, scatter=variants.scatter)
        found = ranks.once(partial(draw, backbone, labels, rows, count, lesson.seed))
        if lesson.corrects:
            found += ranks.once(lambda: neighbours(backbone, rows) + amended_sentences(backbone, rows))
        elif lesson.has_starting_adapter and count:
            found += ranks.once(partial(inherited_rows, backbone, rows, labels, lesson.seed))
        return found

    def _directions(
        self,
        lesson: Lesson,
        memory: Moments,
        inputs: dict[Matrix, torch.Tensor],
        blocks: Sequence[Block],
        rows: Sequence[Encoded],
    ) -> tuple[Region, dict[str, Directions]]:
        """The task's own prompts count as old. A change that they feel would reach all that shares a word with them."""
        targets = sum(len(row.targets) for row in set(lesson.rows))
        rank = math.ceil(DIRECTIONS_PER_ROOT_OF_TARGETS * math.sqrt(targets))
        if lesson.objective.memorises:
            # A subject's rows share its directions, so that it is known in any of them.
            rank = len(
                {(row.tokens[at], row.targets) if row.subject else (row, at) for row in rows for at in row.keyed}
            )
        backbone, by_output, region, found = lesson.adapter, {block.output: block for block in blocks}, {}, {}
        offered = list(by_output)
        renames = lesson.corrects and not lesson.objective.memorises
        others = misplaced_labels(backbone, rows) if renames else lesson.objective.held(rows)
        beside = answer_inputs(backbone, offered, others, memory.positions, lesson.seed) if others else {}
        for matrix, own in observe(backbone, inputs, offered, rows, lesson.seed):
            held = [own.shared * SHARED, own.prompts]
            if others:
                weight = own.answers.norm() / float(inputs[matrix].norm()) * len(inputs[matrix]) ** 0.5
                held.append(beside[matrix].to(weight.device) * weight * (HELD / len(beside[matrix])) ** 0.5)
            old = memory.moment(matrix, "inputs") + Moment.of(torch.cat(held))
            felt, full_gain = [memory.moment(matrix, "gradients")], FULL_GAIN
            if not _is_skill(lesson):
                # Recall needs what is one row's own, on both sides of the matrix. A skill needs what rows share.
                felt, full_gain = [*felt, Moment.of(own.gradients)], 1
            block = by_output[matrix]
            region[block.key] = self._units(lesson, block, own.answers, old)
            columns, count = block.columns_of(region[block.key]), min(rank, self.directions)
            found[matrix.key] = Directions.find(own.answers, old, felt, count, lesson.seed, columns, full_gain)
        gathered = ranks.gather_layers(region)
        return {block.key: gathered[block.key] for block in blocks}, ranks.gather_layers(found)

    def _units(self, lesson: Lesson, block: Block, new: torch.Tensor, old: Moment) -> list[int]:
        count = math.ceil(self.region_share * block.units) if _is_skill(lesson) else block.units
        if self.is_random:
            return sorted(random.Random(derive_seed(lesson.seed, block.key)).sample(range(block.units), count))
        return sorted(gains(new, old).view(block.units, -1).sum(dim=1).topk(count).indices.tolist())


def _is_skill(lesson: Lesson) -> bool:
    """A correction is none, since it must use the directions of what it overrules."""
    return not (lesson.objective.memorises or lesson.corrects)


def _whole(matrix: Matrix) -> Slice:
    return Slice(matrix, 1, torch.arange(matrix.columns))
