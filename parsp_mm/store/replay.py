"""The old rows that a method asks to keep: a share of each task's, or a reservoir over all of them."""

import math
import random
from dataclasses import replace

from parsp_mm.data.examples import Example
from parsp_mm.data.task import Task
from parsp_mm.hashing import sample
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import replay_file, reservoir_file
from parsp_mm.store.stored_rows import example_from


def keep_share(run: RunFolder, rows: list[Example], share: float, seed: int) -> None:
    if count := math.ceil(round(share * len(rows), 6)):
        run.add(replay_file(len(run.record.tasks)), [example.to_dict() for example in sample(rows, count, seed)])


def keep_in_reservoir(run: RunFolder, rows: list[Example], size: int, seed: int) -> None:
    """Every row so far has the same chance to be in it."""
    stage, generator = len(run.record.tasks), random.Random(seed)
    kept = run.rows(reservoir_file(stage - 1)) if run.has(reservoir_file(stage - 1)) else []
    before = sum(task.train_rows or 0 for task in run.record.tasks[:-1])
    for seen, example in enumerate(rows, start=before + 1):
        place = len(kept) if len(kept) < size else generator.randrange(seen)
        if place < size:
            kept[place : place + 1] = [{"stage": stage, **example.to_dict()}]
    run.discard(reservoir_file(stage - 1))
    run.add(reservoir_file(stage), kept)


def kept_tasks(run: RunFolder) -> list[Task]:
    """Each earlier task with only its kept rows to train on."""
    file = reservoir_file(len(run.record.tasks))
    reservoir, tasks = run.rows(file) if run.has(file) else [], []
    for stage, entry in enumerate(run.record.tasks, start=1):
        rows = run.rows(replay_file(stage)) if run.has(replay_file(stage)) else []
        rows += [row for row in reservoir if row["stage"] == stage]
        if rows:
            task = replace(entry.task(), mirror=False, metric="nll", classes=(), stretch=None)
            examples = [example_from(row, run) for row in rows]
            tasks.append(replace(task, train=examples, choices=entry.head or task.choices))
    return tasks
