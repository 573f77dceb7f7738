"""A run's scores as one table, for the terminal and the page alike."""

from collections.abc import Mapping
from itertools import compress

from parsp_mm.data.metric import Metric
from parsp_mm.registry import metrics
from parsp_mm.report.tables import without_folders
from parsp_mm.section import Cell, Table
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, Record

START = "start"
MOST_COLUMNS, MOST_LABELS = 12, 30
SUMMARIES = {"AP": "ap", "FP": "fp", "Forget": "forget", "BWT": "bwt"}


def stage_names(record: Record) -> list[str]:
    return [START, *(task.name for task in record.tasks)]


def scored_anchors(record: Record) -> list[Entry]:
    return [anchor for anchor in record.anchors if "test" in anchor.digests]


def metric_of(entry: Entry) -> str:
    return str(entry.settings.get("metric", "accuracy"))


def score_table(record: Record) -> Table:
    anchors = scored_anchors(record)
    columns = [task.name for task in record.tasks] + [f"{one.name} (anchor, {metric_of(one)})" for one in anchors]
    rows: list[list[Cell]] = [
        [stage, *(scores.get(entry.name) for entry in (*record.tasks, *anchors))]
        for stage, scores in zip(stage_names(record), record.scores, strict=True)
    ]
    return Table("scores", ["after", *columns], rows)


def task_table(record: Record) -> Table:
    """A row for each task, which stays readable when the matrix does not. Empty columns are left out."""
    columns = [
        "task",
        "on its training rows",
        "measured by",
        "test rows when learned",
        "test rows now",
        "drift after it",
    ]
    rows: list[list[Cell]] = []
    for task in record.tasks:
        sampled = f", on {share:.0%} of them" if (share := task.train_share_scored or 1) < 1 else ""
        scores = [record.first_score(task), record.scores[-1].get(task.name)]
        metric = task.train_metric and task.train_metric + sampled
        rows.append([task.name, task.train_score, metric, *scores, task.shown_drift])
    used = [not rows or any(row[at] is not None for row in rows) for at in range(len(columns))]
    return Table("by-task", list(compress(columns, used)), [list(compress(row, used)) for row in rows])


def labels_table(run: RunFolder) -> Table:
    rows: list[list[Cell]] = [
        [task.name, one["label"], one["rows"], one["score"], "" if one["is_given"] else "never given"]
        for task in run.record.tasks
        for one in run.labels(task)
    ]
    folded = "Training rows by label" if len(rows) > MOST_LABELS else ""
    return Table("by-label", ["task", "label", "training rows", "score", "note"], rows, folded)


def has_scores(record: Record) -> bool:
    return any("test" in entry.digests for entry in record.entries)


def run_label(run: RunFolder) -> str:
    return without_folders(run.record.label or run.results["method"])


def details_table(entry: Entry, first_column: str, stages: Mapping[str, tuple[RunFolder, int]]) -> Table | None:
    """A task's score and its metric's further figures, for each named model. None if the metric has none."""
    metric = metrics.entries().get(metric_of(entry))
    if metric is None or metric.summary is Metric.summary:
        return None
    found = {
        name: {metric_of(entry): run.record.scores[stage][entry.name], **metric().summary(rows)}
        for name, (run, stage) in stages.items()
        if (rows := run.predictions(stage, entry.name))
    }
    columns = list(dict.fromkeys(key for figures in found.values() for key in figures))
    cells: list[list[Cell]] = [[name, *map(figures.get, columns)] for name, figures in found.items()]
    return Table(f"details-{entry.name}", [f"{entry.name}, {first_column}", *columns], cells) if cells else None
