"""For a while, the run's model as a lossy export will be: rounded, or cut to a rank. And what that costs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from parsp_mm.console import notice
from parsp_mm.files import read_tensors, write_tensors
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.evaluation import mean_score
from parsp_mm.model.weights import Weight
from parsp_mm.protection.deltas import keys_of
from parsp_mm.protection.promises import share
from parsp_mm.scratch import Scratch
from parsp_mm.store.low_rank import Changes
from parsp_mm.store.record import update_file
from parsp_mm.training.course import Course

NOTABLE_LOSS = 1.5


@contextmanager
def converted(backbone: Backbone, rounding: torch.dtype, holding: torch.dtype) -> Iterator[None]:
    """Scoring holds the rounded values in the run's own type, since bf16 is slow on many CPUs."""
    with ExitStack() as undo:
        undo.callback(setattr, backbone.model.config, "dtype", backbone.model.config.dtype)
        undo.callback(setattr, backbone, "dtype", backbone.dtype)
        backbone.dtype = holding
        exact = [(weight, weight.exact()) for weight in backbone.weights.values() if weight.has_remainder]
        for parameter in backbone.model.parameters():
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.to(rounding).to(holding)
        for weight, values in exact:
            undo.callback(setattr, weight, "remainder", weight.remainder)
            weight.remainder = None
            weight.put(..., values.to(rounding))
        yield


@contextmanager
def cut_to_rank(changes: Changes, rank: int) -> Iterator[None]:
    """The old values wait on disk, since they are as large as the matrices."""

    def restore(weight: Weight, file: Path) -> None:
        weight.put(..., read_tensors(file)[0]["values"])

    with ExitStack() as undo:
        aside = Path(undo.enter_context(TemporaryDirectory()))
        for matrix in (one for one in changes.matrices if changes.ranks[one.key] > rank):
            weight = matrix.weight
            write_tensors(file := aside / matrix.key, {"values": weight.values})
            undo.callback(setattr, weight, "remainder", weight.remainder)
            undo.callback(restore, weight, file)
            lost = torch.mm(*changes.cut(matrix, rank)).sub_(torch.mm(*changes.exact(matrix)))
            weight.add(..., lost.to(weight.parameter.device))
        yield


def cost_of_rounding(course: Course, dtype: torch.dtype) -> str:
    """Rounding treats each weight alone, so one that no task changed is the rounded base's."""
    names = (name for task in course.record.tasks for name in course.run.tensor_names(update_file(task.stage)))
    exact = (course.backbone.weights[key].exact() for key in sorted(keys_of(names)))
    error = math.hypot(*(float(torch.dist(one.to(dtype).float(), one)) for one in exact))
    change = math.hypot(*(task.delta_norm for task in course.record.tasks))
    return (
        f"The trained weights were rounded once, with an error of {share(error, change):.0%} of the change's norm, "
        "which no promise covers."
    )


def rescored(course: Course, remedy: str) -> dict[str, float | None]:
    record = course.record
    with course.answering():
        found = course.scorer.score_again(record.entries, course.workspace, Scratch())
    scores = {name: mean_score(rows) if rows else None for name, rows in found.items()}
    pairs = [(record.scores[-1].get(task.name), scores.get(task.name)) for task in record.tasks if not task.is_loss]
    if losses := [before - after for before, after in pairs if before is not None and after is not None]:
        loss = sum(losses) / len(losses)
        advice = f" {remedy}" if loss > NOTABLE_LOSS else ""
        notice(f"The export scores {-loss:+z.1f} points against the run.{advice}")
    else:
        notice(f"Warning: no task has a score in points to show what that costs. To be safe: {remedy}")
    return scores
