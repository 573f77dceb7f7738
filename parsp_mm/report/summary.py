"""A run's scores as one table, for the terminal and the page alike."""

from parsp_mm.report.section import Cell, Table
from parsp_mm.runs.record import Entry, Record

START = "start"
SUMMARIES = {"AP": "ap", "FP": "fp", "Forget": "forget"}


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
