"""Warn of drift, and hold it within a budget."""

from bisect import bisect_left
from collections.abc import Mapping

from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice, quoted
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answer_losses
from parsp_mm.protection.deltas import Delta, merged, scaled
from parsp_mm.store.record import BASE_ANSWERS, Learned
from parsp_mm.training.course import Course

BUDGET_STEPS = 16
NOTABLE_DRIFT, OPENING = 0.15, 16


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
