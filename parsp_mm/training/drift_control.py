"""Two ways to hold drift down: take back what small tasks added up to, or scale one task's update."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice, quoted
from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.methods.parsp import LONG_ANSWER
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answer_losses
from parsp_mm.protection.deltas import Delta, from_tensors, merged, scaled
from parsp_mm.protection.moments import Moments
from parsp_mm.store.record import BASE_ANSWERS, Learned, memory_file, update_file
from parsp_mm.training.course import Course

BUDGET_STEPS = 16
NOTABLE_DRIFT, OPENING = 0.15, 16
ROWS_PER_PASS = 16
# A larger task may well be meant to change how the model answers.
MOST_ROWS, MOST_TARGETS = 256, 4096


def is_prose(task: Task, rows: Sequence[Encoded]) -> bool:
    is_long = fmean(len(row.targets) for row in rows) > LONG_ANSWER
    return is_long or any(row.is_document for row in task.rows("train"))


@torch.no_grad()
def leads(backbone: Backbone, rows: Sequence[Encoded]) -> Tensor:
    """For each row, the least by which a target's logit is ahead of all others. Above 0, the row is answered."""

    def find() -> Tensor:
        found = []
        for start in range(0, len(rows), ROWS_PER_PASS):
            some = rows[start : start + ROWS_PER_PASS]
            with backbone.mixing_types(), backbone.batch(some) as batch:
                logits = backbone.logits(batch.inputs, batch.answer_positions)
            targets = batch.targets[:, None].to(logits.device)
            ahead = logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).amax(dim=1)
            found += [own.min() for own in ahead.cpu().split([len(row.targets) for row in some])]
        return torch.stack(found)

    return ranks.once(find)


def warn_of_drift(course: Course, task: Learned) -> None:
    """Each time that it passes a multiple of what is notable, with the general answer that has changed most."""
    before = max((one.drift or 0 for one in course.record.tasks), default=0)
    if task.drift is None or task.drift // NOTABLE_DRIFT <= before // NOTABLE_DRIFT:
        return
    backbone = course.backbone
    row = ranks.once(lambda: _least_likely(backbone, course.run.tensors(BASE_ANSWERS)))
    (now,) = answer(backbone, [row], len(row.targets))
    was = backbone.prompter.tokenizer.decode(list(row.targets), skip_special_tokens=True)
    notice(
        f"  Warning: general answers have drifted by {task.drift:.2f} nats a token. "
        f"One that began {quoted(was)} now begins {quoted(now)}."
    )


def _least_likely(backbone: Backbone, base: Mapping[str, Tensor]) -> Encoded:
    """Of the base model's answers, by their openings, where a change decides all that follows."""
    parts = [part.tolist() for part in base["tokens"].split(base["lengths"].flatten().tolist())]
    rows = [Encoded.of(prompt, targets[:OPENING]) for prompt, targets in zip(parts[::2], parts[1::2], strict=True)]
    losses = answer_losses(backbone, rows)
    return rows[losses.index(max(losses))]


def is_small(rows: Sequence[Encoded]) -> bool:
    return len(rows) <= MOST_ROWS and sum(len(row.targets) for row in rows) <= MOST_TARGETS


def side_drift(tasks: Sequence[Learned]) -> float:
    """What the tasks have added whose drift is a side effect."""
    drifts = [0.0, *(task.drift or 0.0 for task in tasks)]
    return sum(drifts[task.stage] - drifts[task.stage - 1] for task in tasks if task.drift_is_incidental)


def to_take_back(course: Course, target: float | None) -> dict[str, Delta]:
    """Of those tasks' changes, the part that general answers feel and tasks hardly do. Nothing within the target."""
    if target is None or side_drift(course.record.tasks) <= target or not course.keeps_general_memory:
        return {}
    if not (course.run.can_read(memory_file(1)) and isinstance(memory := course.memory(), Moments)):
        notice(f"  Warning: the drift is past {target:g}, and cannot be taken back without {memory_file(1)}.")
        return {}
    notice(f"  The drift is past {target:g}, so some of what earlier tasks did to general answers is taken back.")

    def compute() -> dict[str, Delta]:
        changes: dict[str, Tensor] = {}
        for task in (task for task in course.record.tasks if task.drift_is_incidental):
            for key, delta in from_tensors(course.run.tensors(update_file(task.stage))).items():
                assert delta.left is not None
                device = course.backbone.weights[key].algebra_device
                changes[key] = delta.left.to(device) @ delta.values.to(device) + changes.get(key, 0)
        general = replace(memory, tensors=course.run.tensors(memory_file(1)))
        return {key: memory.undoing(key, change, general) for key, change in changes.items()}

    return ranks.on_first(compute)


def share_within_budget(course: Course, name: str, deltas: dict[str, Delta]) -> float:
    budget = course.record.setup.training["drift_budget"]
    if budget is None or not deltas:
        return 1.0

    def fits(share: float) -> bool:
        with merged(course.backbone.weights, scaled(deltas, share), keep=False):
            drift = course.drift()
        require(drift is not None, "this run has no drift to hold within training.drift_budget")
        return bool((drift or 0.0) <= budget)

    if fits(1.0):
        return 1.0
    # The shares that fit come first.
    count = bisect_left(range(1, BUDGET_STEPS), True, key=lambda step: not fits(step / BUDGET_STEPS))
    require(count > 0, f"task '{name}': the drift budget of {budget:g} is spent; raise it to go on")
    notice(f"  To keep the drift within {budget:g}, the update is cut to {count / BUDGET_STEPS:.0%} of its size.")
    return count / BUDGET_STEPS
