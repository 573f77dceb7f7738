"""The score matrix and its summaries, as `results.json` holds them."""

from collections.abc import Collection
from statistics import fmean
from typing import Any, Literal

from parsp_mm.store.record import Learned, Record

Scoring = Literal["all", "ends", "minimal"]
"""What is scored beside a task just learned: earlier tasks and anchors, anchors alone, or nothing."""


def averaged_tasks(record: Record) -> list[tuple[int, Learned]]:
    """The tasks behind AP and FP, with their stages. Losses are averaged only where no task has a 0-100 score."""
    tested = [(stage, task) for stage, task in enumerate(record.tasks, start=1) if "test" in task.digests]
    superseded = record.superseded
    tested = [(stage, task) for stage, task in tested if task.name not in superseded]
    return [(stage, task) for stage, task in tested if not task.is_loss] or tested


def set_apart(rows: list[dict[str, Any]], covered: Collection[int]) -> list[dict[str, Any]]:
    """Scored rows that a correction overrules get no weight, unless that would leave none."""
    marked = [row | {"contradicted": True, "weight": 0.0} if at in covered else row for at, row in enumerate(rows)]
    return marked if any(row["weight"] for row in marked) else [row | {"contradicted": True} for row in rows]


def results(record: Record) -> dict[str, Any]:
    names = [task.name for task in record.tasks]
    averaged = averaged_tasks(record)
    ap = _mean([record.first_score(task) for _, task in averaged])
    fp = _mean([record.scores[-1].get(task.name) for _, task in averaged])
    forget = None
    if ap is not None and fp is not None:
        forget = fp - ap if averaged[0][1].is_loss else ap - fp
    return {
        "method": record.setup.method["name"],
        "tasks": names,
        "zero_shot": [record.scores[0].get(name) for name in names],
        "matrix": [[scores.get(name) for name in names] for scores in record.scores[1:]],
        "ap": ap,
        "fp": fp,
        "forget": forget,
        "acc": fp,
        "bwt": _backward_transfer(record),
        "drift": [task.drift for task in record.tasks],
        "media_drift": [task.media_drift for task in record.tasks],
        "anchors": {
            anchor.name: [scores.get(anchor.name) for scores in record.scores]
            for anchor in record.anchors
            if "test" in anchor.digests
        },
    }


def _backward_transfer(record: Record) -> float | None:
    """The mean change of every task but the last, which cannot have changed."""
    earlier = [task for stage, task in averaged_tasks(record) if stage < len(record.tasks)]
    learned = _mean([record.first_score(task) for task in earlier])
    kept = _mean([record.scores[-1].get(task.name) for task in earlier])
    return None if learned is None or kept is None else kept - learned


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known and len(known) == len(scores) else None
