"""After a merge: teach labels that never met to keep apart, and find those that cannot."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress
from typing import Any

from parsp_mm import ranks
from parsp_mm.hashing import derive_seed
from parsp_mm.methods.method import Lesson, make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answered
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.moments import Moments
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.prototypes import Prototype
from parsp_mm.protection.region import Region
from parsp_mm.protection.updates import attached
from parsp_mm.scratch import Scratch
from parsp_mm.training.course import Course
from parsp_mm.training.loop import TaskTrainer, Training

ROWS_A_LABEL, ROWS_A_STEP, LEAST_STEPS = 80, 32, 96
UNBOUNDED = 1e9
# Of each label's rows. They are not trained on, since even rows that contradict each other can be learned by heart.
ROWS_ASKED = 8
# Two labels for the same requests lose shares of their rows to each other that add up to about 1.
CONFLICTING_SHARE = 0.75


@dataclass(frozen=True)
class Label:
    step: str
    run: int
    """The first of the merged runs that has it."""
    prototype: Prototype


def rows_to_keep(backbone: Backbone, label: Label, seed: int) -> list[Encoded]:
    """Made-up rows that the label's own run answers with it. The others may have nothing to do with it."""
    generator = random.Random(derive_seed(seed, label.step, label.prototype.answer))
    rows = [label.prototype.made_up(generator) for _ in range(ROWS_A_LABEL)]
    return list(compress(rows, ranks.once(lambda: answered(backbone, rows))))


class _Reconciling(Objective):
    """All its rows are remembered, so it needs the directions of little gain too."""

    memorises = True


def reconciling_update(course: Course, memory: Moments, rows: Sequence[Encoded]) -> tuple[dict[str, Delta], Region]:
    """It is there to change old tasks' answers, so no bound on their disturbance holds it."""
    backbone, setup = course.backbone, course.record.setup
    seed, size = derive_seed(setup.seed, "merge"), min(ROWS_A_STEP, setup.training["batch_size"] or ROWS_A_STEP)
    schedule: dict[str, Any] = {"batch_size": size, "gradient_accumulation": ROWS_A_STEP // size, "log_with": None}
    epochs = math.ceil(LEAST_STEPS / math.ceil(len(rows) / ROWS_A_STEP))
    method = make_method(setup.method | {"max_disturbance": UNBOUNDED})
    objective = _Reconciling(backbone)
    with backbone.exactly():
        update = method.begin(Lesson(adapter=backbone, rows=rows, seed=seed, memory=memory, chosen_objective=objective))
        with attached(backbone, update, seed) as parameters:
            TaskTrainer(
                name="the merge",
                backbone=backbone,
                method=method,
                update=update,
                settings=replace(Training(**setup.training), epochs=epochs, **schedule),
                lr=method.learning_rate(backbone),
                seed=seed,
                scratch=Scratch(),
                logs=course.workspace.logs,
                objective=objective,
            ).train(parameters, rows, ())
            return update.deltas(), update.region or {}


def conflicts(course: Course, labels: Sequence[Label], rows: Sequence[Sequence[Encoded]]) -> list[dict[str, Any]]:
    """Labels whose rows still get a label from another run."""
    backbone, merge = course.backbone, course.record.merge
    assert merge
    given = ranks.once(lambda: _answers(backbone, [row for own in rows for row in own[:ROWS_ASKED]]))
    texts = [backbone.prompter.answer_text(label.prototype.answer) for label in labels]
    counts: dict[tuple[str, str], Counter[str]] = {}
    for label, text, own in zip(labels, texts, rows, strict=True):
        counts[label.step, text] = Counter(given.pop(0) for _ in own[:ROWS_ASKED])
    found = []
    for first, second in combinations(counts, 2):
        lost = {(one, other): counts[one][other[1]] for one, other in ((first, second), (second, first))}
        is_lost = first[1] != second[1] and sum(lost.values()) >= CONFLICTING_SHARE * ROWS_ASKED
        if is_lost and merge.were_apart(first[0], second[0]):
            (name, text), (other, its) = pair = max(lost, key=lost.__getitem__)
            share = lost[pair] / counts[name, text].total()
            found.append({"task": name, "label": text, "other_task": other, "other_label": its, "share": share})
    return found


def _answers(backbone: Backbone, rows: Sequence[Encoded]) -> list[str]:
    given: dict[int, str] = {}
    for group in backbone.passes(rows, LONGEST_LABEL) if rows else ():
        given |= zip(group, answer(backbone, [rows[at] for at in group], LONGEST_LABEL), strict=True)
    return [given[at] for at in range(len(rows))]
