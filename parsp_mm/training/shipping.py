"""Export a run, and measure what the export's form costs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from parsp_mm.console import notice
from parsp_mm.errors import require, unknown
from parsp_mm.model.evaluation import mean_score
from parsp_mm.model.loading import DTYPES
from parsp_mm.protection.deltas import Delta, merged
from parsp_mm.report.card import model_card
from parsp_mm.scratch import Scratch
from parsp_mm.store.exporting import export, require_free
from parsp_mm.store.folder import require_begun
from parsp_mm.store.low_rank import cut_to_rank, save_adapter, summed_changes
from parsp_mm.training.course import Course

NOTABLE_LOSS = 1.5


def ship(
    course: Course, folder: Path, *, lora: bool = False, rank: int | None = None, dtype: str | None = None
) -> None:
    course.require_idle()
    course.method.require_mergeable()
    require_free(folder)
    require_begun(course.run)
    require(lora or rank is None, "a rank is for a LoRA adapter; add --lora")
    require(not (lora and dtype), "a LoRA adapter is small, and always float32")
    require(dtype is None or dtype in DTYPES, unknown("dtype", dtype, DTYPES))
    backbone, save = course.backbone, course.backbone.save
    promises = ", ".join(course.method.promises) or "none"
    facts, scores = [f"The run's promises, which `parsp audit` checks: {promises}."], {}
    if lora:
        change, whole = cut_to_rank(course.run, backbone, rank), summed_changes(course.run, backbone)
        facts.append(f"This adapter has rank {change.rank}, and keeps {change.kept:.1%} of the change's effect.")
        notice(facts[-1])
        lost = {key: Delta(values=delta.dense() - whole[key]) for key, delta in change.deltas.items()}
        with merged(backbone.weights, lost, keep=False):
            scores = _rescored(course, "Raise --rank.")
        save = partial(save_adapter, change, backbone, course.run)
    with ExitStack() as undo:
        if dtype and dtype != backbone.dtype_name:
            undo.enter_context(_converted(course, DTYPES[dtype], backbone.dtype))
            facts.append(f"The weights were rounded once, from {backbone.dtype_name} to {dtype}.")
            scores = _rescored(course, "Export in float32, or with --lora.")
            undo.enter_context(_converted(course, DTYPES[dtype], DTYPES[dtype]))
        export(
            save, folder, {"README.md": model_card(course.record, "peft" if lora else "transformers", scores, facts)}
        )


@contextmanager
def _converted(course: Course, rounding: torch.dtype, holding: torch.dtype) -> Iterator[None]:
    """Scoring holds the rounded values in the run's own type, since bf16 is slow on many CPUs."""
    before = [(weight, weight.data) for weight in course.backbone.model.parameters()]
    dtype = course.backbone.model.config.dtype
    try:
        for weight, values in before:
            weight.data = values.to(rounding).to(holding)
        yield
    finally:
        course.backbone.model.config.dtype = dtype
        for weight, values in before:
            weight.data = values


def _rescored(course: Course, remedy: str) -> dict[str, float | None]:
    record = course.record
    with course.answering():
        found = course.scorer.score_again(record.entries, course.workspace, Scratch())
    scores = {name: mean_score(rows) if rows else None for name, rows in found.items()}
    pairs = [(record.scores[-1].get(task.name), scores.get(task.name)) for task in record.tasks if not task.is_loss]
    if losses := [before - after for before, after in pairs if before is not None and after is not None]:
        loss = sum(losses) / len(losses)
        notice(
            f"The export scores {-loss:+.1f} points against the run." + (f" {remedy}" if loss > NOTABLE_LOSS else "")
        )
    return scores
