"""Take any step out of a run: merge again without it, and teach again what came after it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.task import Task
from parsp_mm.errors import naming, require, unknown
from parsp_mm.methods.method import make_method
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.parts import independent, parts_of
from parsp_mm.store.record import Entry, Learned, Record
from parsp_mm.store.results import Scoring
from parsp_mm.store.undoing import drop_anchor, truncate
from parsp_mm.training.course import Course
from parsp_mm.training.history import built_anew, take_over
from parsp_mm.training.merging import merged_course
from parsp_mm.training.session import Session


def forget(course: Course, name: str) -> None:
    """Make the run what it would be without this task or anchor. If it fails, nothing has changed."""
    course.require_untouched()
    require_forgettable(course.run, name, course.scorer.known)
    take_over(course, _without(course.run.copy(), name, course))
    notice(f"Forgotten: {name}")


def require_forgettable(run: RunFolder, name: str, known: Mapping[str, Task] = {}) -> None:
    """Reads every row that must be taught again, before any work is done."""
    names = [step.name for step in run.record.steps if not step.is_default]
    require(name in names, unknown("task or anchor", name, names))
    for part in (part for part in parts_of(run) if part.record.has_entry(name)):
        require_forgettable(part, name, known)
    for step in _steps_to_repeat(run.record, name):
        with naming(f"nothing was forgotten, since '{step.name}' cannot be taught again without '{name}'"):
            _recorded_task(step, known)


def _steps_that_stay(record: Record, name: str) -> int:
    at, step = next((at, step) for at, step in enumerate(record.steps) if step.name == name)
    if at < len(record.merged):
        return len(record.merged)
    if not (step.protected or isinstance(step, Learned)):
        return len(record.steps)
    # The rows that a task has displaced from a reservoir come back only if that is filled again.
    return 0 if make_method(record.setup.method).reservoir else at


def _steps_to_repeat(record: Record, name: str) -> list[Entry]:
    later = record.steps[_steps_that_stay(record, name) :]
    return [step for step in later if not step.is_default and step.name != name]


def _recorded_task(step: Entry, known: Mapping[str, Task]) -> Task:
    require(not isinstance(step, Learned) or step.lr is not None, "it was trained in a loop of your own")
    task = known.get(step.name) or step.task()
    for split, rows in step.digests.items():
        require(getattr(task, split) is not None, f"its {split} rows were given in memory")
        require(task.digest(split) == rows, f"{getattr(task, split)} has changed")
    return task


def _without(before: RunFolder, name: str, like: Course) -> Course:
    run, later = before.copy(), _steps_to_repeat(before.record, name)
    if any(step.name == name for step in before.record.merged):
        parts = [_without(one, name, like).run if one.record.has_entry(name) else one for one in parts_of(before)]
        course = merged_course(independent(parts), like.load_base(), like.load_base, like.scorer.known)
        run.become(course.run)
        course.run = course.scorer.run = run
        course.workspace = like.workspace
    else:
        if (count := _steps_that_stay(before.record, name)) < len(run.record.steps):
            truncate(run, count)
        else:
            drop_anchor(run, name)
        course = built_anew(run, like)
    run.has_undone = True
    if later:
        run.record.config = deepcopy(before.record.config)
    if config := run.record.config:
        config |= {kind: [one for one in config[kind] if one["name"] != name] for kind in ("anchors", "tasks")}
    course.mend_memory()
    _repeat(course, later, before)
    _complete_scores(course)
    return course


def _repeat(course: Course, steps: Sequence[Entry], before: RunFolder) -> None:
    """Each with the settings that it had."""
    for step in steps:
        _set(course, step.chosen)
        task = _recorded_task(step, course.scorer.known)
        if not isinstance(step, Learned):
            course.protect(task)
            continue
        course.run.borrow_scores(0, before, 0, [step.name])
        with Session(course, task, _scoring(course.record, step.name)) as session:
            session.train()
    if steps:
        _set(course, before.record.setup.chosen)


def _set(course: Course, chosen: Mapping[str, Any]) -> None:
    course.record.setup.max_tokens = chosen["max_tokens"]
    course.change(chosen["method"], chosen["training"])


def _scoring(record: Record, name: str) -> Scoring:
    config = record.config or {"tasks": []}
    scoring: Scoring = config["scoring"] if any(one["name"] == name for one in config["tasks"][:-1]) else "all"
    return scoring


def _complete_scores(course: Course) -> None:
    """A stream that scores everything only after its last task may have another last one now."""
    if missing := [entry for entry in course.record.entries if entry.name not in course.record.scores[-1]]:
        course.score_now(missing)
