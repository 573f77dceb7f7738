"""Two ways to hold drift down: take back what small tasks added up to, or scale one task's update."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.methods.parsp import LONG_ANSWER
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.deltas import Delta, from_tensors, merged, scaled
from parsp_mm.protection.moments import Moments
from parsp_mm.store.record import Learned, memory_file, update_file
from parsp_mm.training.course import Course

BUDGET_STEPS = 16
# A larger task may well be meant to change how the model answers.
MOST_ROWS, MOST_TARGETS = 256, 4096


def is_prose(task: Task, rows: Sequence[Encoded]) -> bool:
    is_long = fmean(len(row.targets) for row in rows) > LONG_ANSWER
    return is_long or any(row.is_document for row in task.rows("train"))


def can_be_restrained(task: Task, rows: Sequence[Encoded]) -> bool:
    """A document is there to be learned by heart, and long answers are made of the same text as general ones."""
    return not (task.epochs or is_prose(task, rows))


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
