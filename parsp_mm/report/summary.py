"""A run's scores as one table, for the terminal and the page alike."""

from collections.abc import Mapping

from parsp_mm.data.metric import Metric
from parsp_mm.registry import metrics
from parsp_mm.section import Cell, Table
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, Record
from parsp_mm.store.risks import disturbances

START = "start"
MOST_COLUMNS = 12
SUMMARIES = {"AP": "ap", "FP": "fp", "Forget": "forget", "BWT": "bwt"}


def stage_names(record: Record) -> list[str]:
    return [START, *(task.name for task in record.tasks)]


def scored_anchors(record: Record) -> list[Entry]:
    return [anchor for anchor in record.anchors if "test" in anchor.digests]


def metric_of(entry: Entry) -> str:
    return str(entry.settings.get("metric", "accuracy"))


def untested_notes(record: Record) -> list[str]:
    """Without this, a Forget of 0 would pass for a measurement of tasks that were never scored."""
    tested = ["test" in task.digests for task in record.tasks]
    if all(tested) or not any(tested):
        return []
    if not any(tested[:-1]):
        return ["Only the last task has test rows, so forgetting was not measured."]
    return [f"AP, FP and Forget leave out the tasks that have no test rows: {tested.count(False)} of {len(tested)}."]


def score_table(record: Record) -> Table:
    anchors = scored_anchors(record)
    columns = [task.name for task in record.tasks] + [f"{one.name} (anchor, {metric_of(one)})" for one in anchors]
    rows: list[list[Cell]] = [
        [stage, *(scores.get(entry.name) for entry in (*record.tasks, *anchors))]
        for stage, scores in zip(stage_names(record), record.scores, strict=True)
    ]
    return Table("scores", ["after", *columns], rows)


def task_table(record: Record) -> Table:
    """A row for each task, which stays readable when the matrix does not."""
    moved = disturbances(record)
    rows: list[list[Cell]] = []
    for stage, task in enumerate(record.tasks, start=1):
        scores = [record.scores[at].get(task.name) for at in (stage, -1)]
        figures = [None if one is None else f"{one:.3f}" for one in (moved.get(task.name), task.drift)]
        rows.append([task.name, *scores, *figures])
    return Table("by-task", ["task", "when learned", "now", "disturbed since", "drift after it"], rows)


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
