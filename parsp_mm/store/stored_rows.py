"""Rows that were read once, as a task again. No reader sees them a second time, so they cannot come out otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any

from parsp_mm.data.conversations import MEDIA
from parsp_mm.data.examples import FILES, Example
from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.moving import found_again
from parsp_mm.store.record import Entry

OF_EXAMPLE = {item.name for item in fields(Example)}


def example_from(row: Mapping[str, Any], run: RunFolder) -> Example:
    def moved(path: str) -> str:
        return found_again(path, run.record.homes, run.path)

    own: dict[str, Any] = {key: value for key, value in row.items() if key in OF_EXAMPLE}
    own |= {key: moved(row[key]) for key in FILES if key in row}
    own |= {key: list(map(moved, row[key])) for key in MEDIA.values() if key in row}
    return Example(**own)


def asking(task: Task, rows: Sequence[Example], classes: Sequence[str] = ()) -> Task:
    """A task that scores these finished rows as `task` scores its own. `classes` are a classifier's."""
    limits = {key: getattr(task, key) for key in ("max_text_tokens", "cut", "max_new_tokens")}
    return Task(task.name, test=list(rows), metric=task.metric, choices=classes, **limits)


def last_predictions(run: RunFolder, name: str) -> list[dict[str, Any]]:
    stages = reversed(range(len(run.record.predictions)))
    return next((rows for stage in stages if (rows := run.predictions(stage, name))), [])


def stored_test(run: RunFolder, entry: Entry) -> Task:
    """From its predictions, which hold the test rows in full."""
    rows = [example_from(row, run) for row in last_predictions(run, entry.name)]
    require(bool(rows), "its stored predictions are gone")
    task = asking(entry.task(), rows, getattr(entry, "head", ()))
    if task.digest("test") == entry.digests["test"]:
        return task
    # Only the digest can tell that a picture or clip is still the one that was scored.
    require(not any(row.files for row in rows), "its pictures or clips have changed")
    # A long document has a prediction for each of its windows.
    once = [one for row, copies in groupby(rows) for one in ([row] if row.is_document else copies)]
    return asking(task, once)
