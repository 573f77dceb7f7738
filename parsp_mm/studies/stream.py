"""Run a config's stream into a folder, or go on with it; and change a stored run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, replace
from pathlib import Path

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.task import SPLITS
from parsp_mm.errors import ParspError, require
from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.loading import at_revision, choose_device, load_skeleton
from parsp_mm.report.pages import write_run_report
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import WORK, RunFolder, holds_run, locked, require_begun
from parsp_mm.store.record import Setup
from parsp_mm.studies.config import Config
from parsp_mm.studies.resuming import going_on, is_at_hand
from parsp_mm.training.course import Course
from parsp_mm.training.loop import require_tracker
from parsp_mm.training.session import Session, require_answers_alone
from parsp_mm.training.workspace import Workspace


def check_config(config: Config, out: Path | None, workspace: Workspace) -> Backbone:
    """Find every mistake that can be found without the model's weights. Returns the backbone without them."""
    run = RunFolder.open(out) if out and holds_run(out) else None
    config = going_on(config, run) if run else config
    to_come = [task for task in (*config.anchors, *config.tasks) if not (run and run.record.has_entry(task.name))]
    for task in to_come:
        task.digests()
        require_answers_alone(task)
    ranks.require_known_launcher()
    choose_device(config.device)
    require_tracker(config.training["log_with"])
    place = at_revision(config.model, config.revision)
    skeleton = load_skeleton(place, config.adapter, config.processor, **config.prompting)
    make_method(config.method).check_settings(skeleton, config.training)
    for task in to_come:
        for split in SPLITS:
            workspace.encode(skeleton, task, split)
    return skeleton


def run_stream(config: Config, out: Path, workspace: Workspace, label: str | None = None) -> RunFolder:
    """Expects `check_config` to have passed."""
    with locked(out):
        workspace = _inside(out, workspace)
        run = RunFolder.open(out) if holds_run(out) else None
        if run is not None and all(run.record.has_entry(task.name) for task in (*config.anchors, *config.tasks)):
            require(not (lost := run.damaged()), f"{out}: {', '.join(lost)} missing or changed; restore from a copy")
            notice(f"{out} is already finished.")
            run.refresh()
        else:
            course = _resume(config := going_on(config, run), out, run.record.setup) if run else _start(config, label)
            course.workspace = workspace
            _teach(course, config, out)
            run = course.run
        workspace.work.clear()
        write_run_report(run)
    return run


def _start(config: Config, label: str | None) -> Course:
    setup = Setup(
        **{item.name: copy(getattr(config, item.name)) for item in fields(Setup) if hasattr(config, item.name)}
    )
    course = Course.from_base(config.adapter, make_method(config.method), setup, config.device)
    course.record.config, course.record.label = config.identity(), label
    return course


def _resume(config: Config, out: Path, setup: Setup) -> Course:
    # The code that is run is what the user's own config names, not what the folder says.
    is_same_code = (setup.adapter, setup.method["name"]) == (config.adapter, config.method["name"])
    course = Course.open(out, None if config.model == setup.model else config.model, config.device, is_same_code)
    record = course.record
    done = sum(record.has_entry(task.name) for task in config.tasks)
    notice(f"Resuming {out} with {done} of {len(config.tasks)} tasks finished")
    course.change(config.method, config.training, config.max_tokens)
    record.config = config.identity({entry.name: entry.digests for entry in record.entries})
    course.scorer.known |= {task.name: task for task in (*config.anchors, *config.tasks)}
    for entry in (entry for entry in record.entries if entry.name in course.scorer.known):
        task = course.scorer.known[entry.name]
        entry.settings |= {split: task.settings()[split] for split in SPLITS if is_at_hand(task, split)}
    return course


def _teach(course: Course, config: Config, out: Path) -> None:
    notice(f"{config.method['name']} on {config.model} ({course.backbone.dtype_name}, {course.backbone.device})")

    def commit() -> None:
        course.commit(out)
        course.workspace.work.clear()

    course.commit(out)
    for anchor in config.anchors:
        if not course.record.has_entry(anchor.name):
            course.protect(anchor)
            commit()
    # A classifier has no head for a task before it learns it.
    for task in config.tasks if config.zero_shot and not course.backbone.task_heads else ():
        if task.test and course.stage == 0 and task.name not in course.record.scores[0]:
            course.score_zero_shot(task)
            commit()
    to_come = [task for task in config.tasks if not course.record.has_entry(task.name)]
    for task in to_come:
        with Session(course, task, "all" if task is to_come[-1] else config.scoring) as session:
            session.train()
        commit()


@contextmanager
def changing(folder: Path, model: str | None, device: str, trust_code: bool) -> Iterator[Course]:
    """A stored run, committed if the block ends well. After an error it is as it was; after a kill, work is reused."""
    require_begun(RunFolder.open(folder))
    with locked(folder):
        course = Course.open(folder, model, device, trust_code)
        course.workspace = _inside(folder, course.workspace)
        try:
            yield course
            course.commit(folder)
        except Exception:
            course.workspace.work.clear()
            raise
        course.workspace.work.clear()
        try:
            write_run_report(course.run)
        except (ParspError, KeyboardInterrupt) as error:
            notice(f"The change is stored, but its report was not written. {error}")


def _inside(folder: Path, workspace: Workspace) -> Workspace:
    return replace(workspace, work=Scratch(folder / WORK), logs=folder / "logs")
