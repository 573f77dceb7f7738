"""How well the model's confidence sorts right answers from wrong ones."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean

from parsp_mm.section import Cell, Section, Table
from parsp_mm.store.folder import RunFolder

THRESHOLDS = (0.5, 0.9, 0.99)
ALL = "all tasks"


def chance_of_order(right: Sequence[float], wrong: Sequence[float]) -> float | None:
    """The area under the ROC curve, in per cent. A tie counts half."""
    below = sorted(wrong)
    if not (right and wrong):
        return None
    return 50 * fmean(bisect_left(below, one) + bisect_right(below, one) for one in right) / len(wrong)


def _cells(rows: Sequence[tuple[float, bool]]) -> list[Cell]:
    right, wrong = ([sure for sure, is_right in rows if is_right == wanted] for wanted in (True, False))
    cells: list[Cell] = [len(rows), 100 * len(right) / len(rows), chance_of_order(right, wrong)]
    for least in THRESHOLDS:
        kept = [is_right for sure, is_right in rows if sure >= least]
        cells += [100 * len(kept) / len(rows), 100 * fmean(kept) if kept else None]
    return cells


def confidence(run: RunFolder) -> Section | None:
    """Of the tasks whose answers are either right or wrong."""
    tasks = {}
    for task in (task for task in run.record.tasks if not task.is_loss):
        rows = [row for row in run.predictions(-1, task.name) if row["weight"]]
        if rows and all("confidence" in row and row["score"] in (0, 100) for row in rows):
            tasks[task.name] = [(row["confidence"], row["score"] == 100) for row in rows]
    if not tasks:
        return None
    lines = [*tasks.items(), *[(ALL, [row for rows in tasks.values() for row in rows])] * (len(tasks) > 1)]
    columns = ["task", "test rows", "right (%)", "sorted (AUROC, %)"]
    columns += [name for least in THRESHOLDS for name in (f"at {least} or more (%)", f"right at {least} (%)")]
    text = (
        "An answer's confidence is the model's probability of writing it, as `parsp predict` gives it. "
        "Sorted is how often a right answer has more than a wrong one; 50 is chance. "
        "For each threshold, the table has the share of rows that reach it, and how many of those are right."
    )
    return Section("Confidence", text, tables=[Table("confidence", columns, [[n, *_cells(rows)] for n, rows in lines])])
