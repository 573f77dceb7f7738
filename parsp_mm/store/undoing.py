"""Take tasks out of a run's record. The weights follow, since they are always the base plus the stored updates."""

from parsp_mm.errors import require
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import memory_file, reservoir_file
from parsp_mm.store.restoring import stage_after


def stage_to_return_to(run: RunFolder, task: str | None) -> int:
    stage = len(run.record.tasks) - 1 if task is None else stage_after(run, task)
    require(0 <= stage < len(run.record.tasks), "there is no task to take back")
    return stage


def truncate(run: RunFolder, stage: int) -> None:
    """If the memory of that stage is no longer kept, the record names a file that it lacks."""
    record = run.record
    undone = [entry for entry in (*record.tasks, *record.anchors) if entry.stage > stage]
    kept = len([entry for entry in record.remembered if entry.stage <= stage])
    if kept < len(record.remembered):
        for count in range(kept + 1, len(record.remembered) + 1):
            run.discard(memory_file(count))
        record.memory = memory_file(kept) if kept else None
    if run.has(reservoir := reservoir_file(len(record.tasks))):
        # The rows that theirs displaced do not come back.
        run.add(reservoir_file(stage), [row for row in run.rows(reservoir) if row["stage"] <= stage])
        run.discard(reservoir)
    for later in range(stage + 1, len(record.tasks) + 1):
        for name in [*run.names_in(f"tasks/{later:03}/"), *record.predictions[later].values()]:
            run.discard(name)
    for entry in undone:
        record.scores[0].pop(entry.name, None)
        run.discard(record.predictions[0].pop(entry.name, ""))
    record.anchors = [anchor for anchor in record.anchors if anchor.stage <= stage]
    del record.tasks[stage:], record.scores[stage + 1 :], record.predictions[stage + 1 :]
