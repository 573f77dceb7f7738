"""Run a config's stream into a folder, or go on with it; and add a task to a stored run."""

from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from parsp_mm import ranks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.loading import choose_device, load_skeleton
from parsp_mm.console import notice
from parsp_mm.errors import require
from parsp_mm.learner import Learner, teacher_of
from parsp_mm.method import make_method, method_class
from parsp_mm.report.pages import write_run_report
from parsp_mm.runs.config import Config, differences
from parsp_mm.runs.folder import WORK, RunFolder, holds_run, locked
from parsp_mm.runs.record import Setup
from parsp_mm.runs.scratch import Scratch
from parsp_mm.runs.workspace import Workspace
from parsp_mm.task import SPLITS, Task
from parsp_mm.teaching import Teacher
from parsp_mm.training import Training, require_tracker


def check_config(config: Config, out: Path | None, workspace: Workspace) -> Adapter:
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
            teacher = _resume(config, out, run.record.setup) if run else _start(config, label)
            teacher.workspace = workspace
            _teach(teacher, config, out)
            run = teacher.run
        workspace.work.clear()
        write_run_report(run)
    return run


def _start(config: Config, label: str | None) -> Teacher:
    settings = ("adapter", "method", "training", "dtype", "device", "processor", "seed", "system", "max_tokens")
    teacher = teacher_of(Learner.from_pretrained(config.model, **{name: getattr(config, name) for name in settings}))
    teacher.record.config, teacher.record.label = config.identity(), label
    return teacher


def _resume(config: Config, out: Path, setup: Setup) -> Teacher:
    # The code that is run is what the user's own config names, not what the folder says.
    is_same_code = (setup.adapter, setup.method["name"]) == (config.adapter, config.method["name"])
    teacher = teacher_of(Learner.load(out, model=config.model, device=config.device, trust_code=is_same_code))
    names = [task.name for task in teacher.record.tasks]
    require(
        names == [task.name for task in config.tasks[: len(names)]],
        f"{out} has since learned other tasks than the config's; go on with `parsp learn`",
    )
    notice(f"Resuming {out} with {len(names)} of {len(config.tasks)} tasks finished")
    teacher.record.setup.training = config.training
    teacher.scorer.known |= {task.name: task for task in (*config.anchors, *config.tasks)}
    return teacher


def _teach(teacher: Teacher, config: Config, out: Path) -> None:
    notice(f"{config.method['name']} on {config.model} ({teacher.adapter.dtype_name}, {teacher.adapter.device})")

    def commit() -> None:
        teacher.run.commit(out)
        teacher.workspace.work.clear()

    teacher.run.commit(out)
    protected = [anchor.name for anchor in teacher.record.anchors]
    for anchor in config.anchors:
        if anchor.name not in protected:
            teacher.protect(anchor)
            commit()
    # A classifier has no head for a task before it learns it.
    for task in config.tasks if config.zero_shot and not teacher.adapter.task_heads else ():
        if task.test and teacher.stage == 0 and task.name not in teacher.record.scores[0]:
            teacher.score_zero_shot(task)
            commit()
    for task in config.tasks[teacher.stage :]:
        teacher.learn(task, scoring="all" if task is config.tasks[-1] else config.scoring)
        commit()


def learn_task(folder: Path, task: Task, *, model: str | None, device: str, trust_code: bool) -> RunFolder:
    """One more task. After an error the folder is as it was; after a kill the same command goes on."""
    task.digests()
    record = RunFolder.open(folder).record
    require(not record.has_entry(task.name), f"{folder} already has a task or anchor named '{task.name}'")
    with locked(folder):
        teacher = teacher_of(Learner.load(folder, model=model, device=device, trust_code=trust_code))
        teacher.workspace = _inside(folder, teacher.workspace)
        try:
            teacher.learn(task)
            teacher.run.commit(folder)
        except Exception:
            teacher.workspace.work.clear()
            raise
        teacher.workspace.work.clear()
        write_run_report(teacher.run)
    return teacher.run


def _inside(folder: Path, workspace: Workspace) -> Workspace:
    return replace(workspace, work=Scratch(folder / WORK), logs=folder / "logs")
