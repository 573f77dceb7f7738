"""Warn of drift, and hold it within a budget."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from parsp_mm import ranks
from parsp_mm.console import notice, quoted
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answer_losses
from parsp_mm.protection.deltas import Delta, merged, scaled
from parsp_mm.protection.drift import TEXT, base_rows
from parsp_mm.store.record import BASE_ANSWERS, Learned
from parsp_mm.training.course import Course

BUDGET_STEPS = 16
NOTABLE_DRIFT, OPENING = 0.15, 16


def note_drift(course: Course, task: Learned) -> None:
    task.media_drift = course.drift()
    task.drift = task.media_drift.pop(TEXT, None)


def warn_of_drift(course: Course, task: Learned) -> None:
    """Each time that it passes a multiple of what is notable, with the general answer that has changed most."""
    backbone = course.backbone
    for kind, drift in _drifts(task).items():
        before = max((_drifts(one).get(kind, 0) for one in course.record.tasks), default=0)
        if drift // NOTABLE_DRIFT <= before // NOTABLE_DRIFT:
            continue
        rows = base_rows(backbone, course.run.tensors(BASE_ANSWERS))[kind]
        about = "" if kind == TEXT else f" to {kind} requests"
        notice(f"  Warning: general answers{about} have drifted by {drift:.2f} nats a token.{_example(backbone, rows)}")


def _example(backbone: Backbone, rows: Sequence[Encoded]) -> str:
    """An answer's chances can change while its words stay."""
    row = ranks.once(partial(_least_likely, backbone, rows))
    was = quoted(backbone.prompter.tokenizer.decode(list(row.targets), skip_special_tokens=True))
    now = quoted(*answer(backbone, [row], len(row.targets)))
    return "" if was == now else f" One that began {was} now begins {now}."


def _drifts(task: Learned) -> dict[str, float]:
    return {TEXT: task.drift or 0.0, **task.media_drift}


def _least_likely(backbone: Backbone, rows: Sequence[Encoded]) -> Encoded:
    """Of the base model's answers, by their openings, where a change decides all that follows."""
    rows = [row.up_to(min(OPENING, len(row.targets))) for row in rows]
    losses = answer_losses(backbone, rows)
    return rows[losses.index(max(losses))]


def share_within_budget(course: Course, name: str, deltas: dict[str, Delta]) -> float:
    budget = course.record.setup.training["drift_budget"]
    if budget is None or not deltas:
        return 1.0

    def fits(share: float) -> bool:
        with merged(course.backbone.weights, scaled(deltas, share), keep=False):
            drifts = course.drift()
        require(bool(drifts), "this run has no drift to hold within training.drift_budget")
        return bool(max(drifts.values()) <= budget)

    if fits(1.0):
        return 1.0
    # The shares that fit come first.
    count = bisect_left(range(1, BUDGET_STEPS), True, key=lambda step: not fits(step / BUDGET_STEPS))
    require(count > 0, f"task '{name}': the drift budget of {budget:g} is spent; raise it to go on")
    notice(f"  To keep the drift within {budget:g}, the update is cut to {count / BUDGET_STEPS:.0%} of its size.")
    return count / BUDGET_STEPS
