"""Take steps out of a run's record. The weights follow, since they are always the base plus the stored updates."""

from typing import Any

from parsp_mm.errors import require
from parsp_mm.store.first_moments import FIRST_SKETCHES
from parsp_mm.store.folder import PARTS, RunFolder
from parsp_mm.store.record import (
    BASE_ANSWERS,
    CONFLICTS,
    Entry,
    Learned,
    Record,
    memory_file,
    reservoir_file,
    summed_file,
)
from parsp_mm.store.restoring import stage_after


def steps_before(record: Record, stage: int) -> int:
    """How many came before the task that follows this stage."""
    return sum(step.stage <= stage for step in record.steps)


def steps_to_keep(run: RunFolder, to: str | None) -> int:
    """All but the last, or those up to `to`. A task's own anchors stay, unless nothing else follows it."""
    record = run.record
    names = [step.name for step in record.steps]
    if to is None:
        count = max((at for at, step in enumerate(record.steps) if not step.is_default), default=len(names))
    elif any(anchor.name == to for anchor in record.anchors):
        count = names.index(to) + 1
    elif (stage := stage_after(run, to)) < len(record.tasks):
        count = steps_before(record, stage)
    else:
        count = names.index(to) + 1 if stage else 0
    require(count < len(names), "there is no task or anchor to take back")
    return count


def truncate(run: RunFolder, count: int) -> list[Entry]:
    """Keep so many steps, and return the others. If the memory of then is gone, the record names a file it lacks."""
    record, steps = run.record, run.record.steps
    # The default anchor came with the step after it.
    while count and steps[count - 1].is_default:
        count -= 1
    kept, undone = steps[:count], steps[count:]
    stage = sum(isinstance(step, Learned) for step in kept)
    if record.merge and count < record.merge.steps:
        require(
            stage == 0,
            "the tasks of a merge have no order to go back in; `parsp forget` takes any of them out",
        )
        record.merge = None
        for name in (*run.names_in(PARTS), CONFLICTS):
            run.discard(name)
    _restore_settings(record, kept[-1].chosen if kept else record.first_settings)
    _drop_memories(run, sum(step.protected for step in kept))
    if run.has(reservoir := reservoir_file(len(record.tasks))) and stage < len(record.tasks):
        # The rows that theirs displaced do not come back.
        run.add(reservoir_file(stage), [row for row in run.rows(reservoir) if row["stage"] <= stage])
        run.discard(reservoir)
    for task in reversed(record.tasks[stage:]):
        for name in [
            *run.names_in(f"tasks/{task.stage:03}/"),
            *record.predictions[task.stage].values(),
            summed_file(task.stage),
        ]:
            run.discard(name)
        for name, before in task.scores_before.items():
            for scores, score in zip(record.scores, before, strict=False):
                scores |= {name: score} if name in scores else {}
    del record.tasks[stage:], record.scores[stage + 1 :], record.predictions[stage + 1 :]
    for step in undone:
        _drop_scores(run, step.name)
    record.anchors = [step for step in kept if not isinstance(step, Learned)]
    if not stage:
        run.discard(BASE_ANSWERS)
    run.has_undone = True
    return undone


def drop_anchor(run: RunFolder, name: str) -> None:
    """One that is only scored, so that nothing else depends on it."""
    record = run.record
    record.anchors = [anchor for anchor in record.anchors if anchor.name != name]
    _drop_scores(run, name)
    for task in record.tasks:
        task.covers.pop(name, None)
        task.scores_before.pop(name, None)
        task.supersedes = [other for other in task.supersedes if other != name]
    if record.steps and record.steps[-1].is_default:
        truncate(run, len(record.steps))


def _drop_scores(run: RunFolder, name: str) -> None:
    for scores, files in zip(run.record.scores, run.record.predictions, strict=True):
        scores.pop(name, None)
        run.discard(files.pop(name, ""))


def _drop_memories(run: RunFolder, kept: int) -> None:
    if run.can_read(FIRST_SKETCHES) and kept < len(run.record.remembered):
        run.add(FIRST_SKETCHES, {source: one[:, :kept] for source, one in run.tensors(FIRST_SKETCHES).items()})
    if not kept:
        run.discard(FIRST_SKETCHES)
    for count in range(kept + 1, len(run.record.remembered) + 1):
        run.discard(memory_file(count))
        run.record.memory = memory_file(kept) if kept else None


def _restore_settings(record: Record, earlier: dict[str, Any]) -> None:
    """A key that was changed after the last step belongs to no step, and stays."""
    setup, last = record.setup, record.steps[-1]
    if setup.max_tokens == last.max_tokens:
        setup.max_tokens = earlier["max_tokens"]
    for part in ("method", "training"):
        now, planned = getattr(setup, part), (record.config or {}).get(part, {})
        for key, value in earlier[part].items():
            if value != now.get(key) == getattr(last, part).get(key):
                # So that a config which still sets it is seen to ask for a change.
                planned |= {key: value} if planned.get(key) == now.get(key) else {}
                now[key] = value
