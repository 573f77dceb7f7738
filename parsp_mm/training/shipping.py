"""Export a run, and measure what the export's form costs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.errors import require, unknown
from parsp_mm.methods.method import NULL_SPACE
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.evaluation import mean_score
from parsp_mm.model.loading import DTYPES
from parsp_mm.protection.deltas import Delta, from_tensors, merged
from parsp_mm.protection.moments import Moments, offered_columns
from parsp_mm.protection.promises import share
from parsp_mm.report.card import model_card
from parsp_mm.scratch import Scratch
from parsp_mm.store.exporting import export, require_free
from parsp_mm.store.folder import require_begun
from parsp_mm.store.low_rank import cut_to_rank, save_adapter, summed_changes
from parsp_mm.store.record import update_file
from parsp_mm.training.course import Course

NOTABLE_LOSS = 1.5
LOAD_QUANTISED = "Load it so to get the run's scores."
HOLDS_QUANTISED = "This checkpoint holds those values, unpacked, plus the change."


def ship(
    course: Course, folder: Path, *, lora: bool = False, rank: int | None = None, dtype: str | None = None
) -> None:
    require(not ranks.is_sharded(), "save the run, and export it in one process with `parsp export`")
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
        has_remainders = any(weight.has_remainder for weight in backbone.weights.values())
        wanted = dtype or backbone.dtype_name
        if backbone.is_quantised:
            require(
                wanted == backbone.dtype_name, f"a quantised run is exported in its own type, {backbone.dtype_name}"
            )
            facts.append("The run's base was held in nf4. " + (LOAD_QUANTISED if lora else HOLDS_QUANTISED))
        elif not lora and (has_remainders or wanted != backbone.dtype_name):
            if wanted != "float32":
                facts.append(_cost_of_rounding(course, DTYPES[wanted]))
                notice(facts[-1])
                with _converted(backbone, DTYPES[wanted], backbone.dtype):
                    scores = _rescored(course, "Export in float32, or with --lora.")
            undo.enter_context(_converted(backbone, DTYPES[wanted], DTYPES[wanted]))
        card = model_card(course.record, "peft" if lora else "transformers", scores, facts)
        export(save, folder, {"README.md": card})


@contextmanager
def _converted(backbone: Backbone, rounding: torch.dtype, holding: torch.dtype) -> Iterator[None]:
    """Scoring holds the rounded values in the run's own type, since bf16 is slow on many CPUs."""
    with ExitStack() as undo:
        undo.callback(setattr, backbone.model.config, "dtype", backbone.model.config.dtype)
        exact = [(weight, weight.exact()) for weight in backbone.weights.values() if weight.has_remainder]
        for parameter in backbone.model.parameters():
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.to(rounding).to(holding)
        for weight, values in exact:
            undo.callback(setattr, weight, "remainder", weight.remainder)
            weight.remainder = None
            weight.put(..., values.to(rounding))
        yield


def _cost_of_rounding(course: Course, dtype: torch.dtype) -> str:
    """Against both promises. Rounding treats each weight alone, so one that no task changed is the rounded base's."""
    weights, keys = course.backbone.weights, set[str]()
    for stage in range(1, course.stage + 1):
        keys |= from_tensors(course.run.tensors(update_file(stage))).keys()
    errors = {key: (exact := weights[key].exact()).to(dtype).float() - exact for key in sorted(keys)}
    change = math.hypot(*(task.delta_norm for task in course.record.tasks))
    error = share(math.hypot(*(float(one.norm()) for one in errors.values())), change)
    text = f"The trained weights were rounded once, with an error of {error:.0%} of the change's norm"
    # The memory of an earlier stage may be gone.
    memory = course.memory() if course.record.memory and course.run.can_read(course.record.memory) else None
    if isinstance(memory, Moments) and errors:
        columns = offered_columns(course.backbone.blocks)
        moved = memory.disturbance({key: Delta(values=one[:, columns[key]]) for key, one in errors.items()})
        return f"{text}, and the error disturbs no task by more than {max(moved):.2g}."
    return f"{text}, but the error is in no null space." if NULL_SPACE in course.method.promises else f"{text}."


def _rescored(course: Course, remedy: str) -> dict[str, float | None]:
    record = course.record
    with course.answering():
        found = course.scorer.score_again(record.entries, course.workspace, Scratch())
    scores = {name: mean_score(rows) if rows else None for name, rows in found.items()}
    pairs = [(record.scores[-1].get(task.name), scores.get(task.name)) for task in record.tasks if not task.is_loss]
    if losses := [before - after for before, after in pairs if before is not None and after is not None]:
        loss = sum(losses) / len(losses)
        notice(
            f"The export scores {-loss:+z.1f} points against the run." + (f" {remedy}" if loss > NOTABLE_LOSS else "")
        )
    return scores
