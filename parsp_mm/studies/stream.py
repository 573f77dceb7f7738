"""Run a config's stream into a folder, or go on with it; and add a task to a stored run."""

from copy import copy
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.task import SPLITS, Task
from parsp_mm.errors import require
from parsp_mm.methods.method import make_method, method_class
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.loading import choose_device, load_skeleton
from parsp_mm.report.pages import write_run_report
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import WORK, RunFolder, holds_run, locked
from parsp_mm.store.record import Setup
from parsp_mm.studies.config import Config, differences
from parsp_mm.training.course import Course
from parsp_mm.training.loop import Training, require_tracker
from parsp_mm.training.session import Session
from parsp_mm.training.workspace import Workspace


def check_config(config: Config, out: Path | None, workspace: Workspace) -> Backbone:
    """Find every mistake that can be found without the model's weights. Returns the adapter without them."""
    identity = config.identity()
    if out and holds_run(out):
        stored = RunFolder.open(out).record.config
        require(stored is not None, f"{out} holds a run that no config made; choose another folder")
        changes = differences(_with_later_keys(stored or {}, config), identity)
        require(
            not changes,
            f"{out} holds a run of another config: {'; '.join(changes[:5])}. "
            "Choose another folder, or add a task with `parsp learn`.",
        )
    ranks.require_whole_weights()
    choose_device(config.device)
    require_tracker(config.training["log_with"])
    prompting = {"system": config.system, "max_tokens": config.max_tokens}
    skeleton = load_skeleton(config.model, config.adapter, config.processor, **prompting)
    make_method(config.method).check(skeleton)
    for task in (*config.anchors, *config.tasks):
        for split in SPLITS:
            workspace.encode(skeleton, task, split)
    return skeleton


def _with_later_keys(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    """A key that was added after the run was stored had, in effect, its default."""
    completed = dict(stored)
    for key, kind in (("training", Training), ("method", method_class(config.method["name"]))):
        defaults = {item.name: item.default for item in fields(kind) if item.default is not MISSING}
        completed[key] = defaults | stored.get(key, {})
    return completed


def run_stream(config: Config, out: Path, workspace: Workspace, label: str | None = None) -> RunFolder:
    """Expects `check_config` to have passed."""
    with locked(out):
        workspace = _inside(out, workspace)
        run = RunFolder.open(out) if holds_run(out) else None
        if run is not None and len(run.record.tasks) >= len(config.tasks):
            notice(f"{out} is already finished.")
            run.refresh()
        else:
            course = _resume(config, out, run.record.setup) if run else _start(config, label)
            course.workspace = workspace
            _teach(course, config, out)
            run = course.run
        workspace.work.clear()
        write_run_report(run)
    return run


def _start(config: Config, label: str | None) -> Course:
    setup = Setup(**{item.name: copy(getattr(config, item.name)) for item in fields(Setup) if item.name != "wording"})
    course = Course.from_base(config.adapter, make_method(config.method), setup, config.device)
    course.record.config, course.record.label = config.identity(), label
    return course


def _resume(config: Config, out: Path, setup: Setup) -> Course:
    # The code that is run is what the user's own config names, not what the folder says.
    is_same_code = (setup.adapter, setup.method["name"]) == (config.adapter, config.method["name"])
    course = Course.open(out, config.model, config.device, is_same_code)
    names = [task.name for task in course.record.tasks]
    require(
        names == [task.name for task in config.tasks[: len(names)]],
        f"{out} has since learned other tasks than the config's; go on with `parsp learn`",
    )
    notice(f"Resuming {out} with {len(names)} of {len(config.tasks)} tasks finished")
    course.record.setup.training = config.training
    course.scorer.known |= {task.name: task for task in (*config.anchors, *config.tasks)}
    return course


def _teach(course: Course, config: Config, out: Path) -> None:
    notice(f"{config.method['name']} on {config.model} ({course.backbone.dtype_name}, {course.backbone.device})")

    def commit() -> None:
        course.run.commit(out)
        course.workspace.work.clear()

    course.run.commit(out)
    protected = [anchor.name for anchor in course.record.anchors]
    for anchor in config.anchors:
        if anchor.name not in protected:
            course.protect(anchor)
            commit()
    # A classifier has no head for a task before it learns it.
    for task in config.tasks if config.zero_shot and not course.backbone.task_heads else ():
        if task.test and course.stage == 0 and task.name not in course.record.scores[0]:
            course.score_zero_shot(task)
            commit()
    for task in config.tasks[course.stage :]:
        with Session(course, task, "all" if task is config.tasks[-1] else config.scoring) as session:
            session.train()
        commit()


def learn_task(folder: Path, task: Task, *, model: str | None, device: str, trust_code: bool) -> RunFolder:
    """One more task. After an error the folder is as it was; after a kill the same command goes on."""
    task.digests()
    record = RunFolder.open(folder).record
    require(not record.has_entry(task.name), f"{folder} already has a task or anchor named '{task.name}'")
    with locked(folder):
        course = Course.open(folder, model, device, trust_code)
        course.workspace = _inside(folder, course.workspace)
        try:
            with Session(course, task) as session:
                session.train()
            course.run.commit(folder)
        except Exception:
            course.workspace.work.clear()
            raise
        course.workspace.work.clear()
        write_run_report(course.run)
    return course.run


def _inside(folder: Path, workspace: Workspace) -> Workspace:
    return replace(workspace, work=Scratch(folder / WORK), logs=folder / "logs")
