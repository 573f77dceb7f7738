"""Commands that change a stored run."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parsp_mm.data.task import SPLITS
from parsp_mm.errors import require, unknown

if TYPE_CHECKING:
    from parsp_mm.store.record import Record

from parsp_mm.cli.options import Device, Format, Metric, Model, Run, TaskKeys, Trust, app, resumable, task_from


@app.command()
@resumable()
def learn(
    folder: Run,
    name: Annotated[str, typer.Option(help="The new task's name.")],
    train: Annotated[str, typer.Option(metavar="FILE", help="Rows to learn.")],
    test: Annotated[str | None, typer.Option(metavar="FILE", help="Rows to score, now and after later tasks.")] = None,
    validation: Annotated[str | None, typer.Option(metavar="FILE", help="Rows for early stopping.")] = None,
    corrects: Annotated[bool, typer.Option("--corrects", help="These rows overrule what the model knew.")] = False,
    more: Annotated[bool, typer.Option("--more", help="Further rows for the task of this name.")] = False,
    metric: Metric = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Add one task to a stored run. No old data is needed. --set also takes method.*, training.* and max_tokens."""
    from parsp_mm.data.boundaries import divided
    from parsp_mm.report.terminal import print_run
    from parsp_mm.store.folder import RunFolder
    from parsp_mm.studies.config import changed_settings
    from parsp_mm.studies.stream import changing
    from parsp_mm.training.session import Session

    record = RunFolder.open(folder).record
    of_run = [one for one in assignments or [] if one.startswith(("method.", "training.", "max_tokens="))]
    keys = _keys_for_more(record, name) if more else {"name": name}
    require(not record.has_entry(keys["name"]), f"{folder} already has a task or anchor named '{name}'; see --more")
    given = {"train": train, "test": test, "validation": validation, "metric": metric, "format": layout}
    keys |= {key: value for key, value in given.items() if value} | {"corrects": corrects}
    task = task_from([one for one in assignments or [] if one not in of_run], **keys)
    with changing(folder, model, device, trust_code) as course:
        course.change(*changed_settings(course.record.setup, of_run))
        for part in divided(task):
            with Session(course, part) as session:
                session.train()
    print_run(course.run, folder)


def _keys_for_more(record: "Record", name: str) -> dict[str, Any]:
    """A task of its own, so that it can be taken back, which is read and scored as the first was."""
    tasks = {task.name: task for task in record.tasks}
    require(name in tasks, unknown("task", name, tasks))
    number = next(number for number in count(2) if not record.has_entry(f"{name} ({number})"))
    # These chose among the first rows, and would leave some of the new ones out.
    apart = [*SPLITS, *(f"max_{split}_rows" for split in SPLITS), "dataset", "classes", "stretch"]
    return tasks[name].settings | dict.fromkeys(apart) | {"name": f"{name} ({number})"}


@app.command()
@resumable()
def protect(
    folder: Run,
    name: Annotated[str, typer.Option(help="The new anchor's name.")],
    train: Annotated[str, typer.Option(metavar="FILE", help="Rows to protect from here on.")],
    test: Annotated[str | None, typer.Option(metavar="FILE", help="Rows to score after every task.")] = None,
    metric: Metric = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Add an anchor to a stored run: something that the model can do now, and must keep."""
    anchor = task_from(assignments, name=name, train=train, test=test, metric=metric, format=layout)
    from parsp_mm.report.terminal import print_run
    from parsp_mm.studies.stream import changing

    with changing(folder, model, device, trust_code) as course:
        require(course.method.protects_anchors, "this run's method protects nothing")
        course.protect(anchor)
    print_run(course.run, folder)


@app.command()
def undo(
    folder: Run,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Take back all after this one, or `base`.")] = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Take back the last task or anchor, with the settings that it brought."""
    from parsp_mm.report.terminal import print_run
    from parsp_mm.studies.stream import changing
    from parsp_mm.training import history

    with changing(folder, model, device, trust_code) as course:
        history.undo(course, to)
    print_run(course.run, folder)


@app.command()
@resumable()
def forget(
    folder: Run,
    name: Annotated[str, typer.Argument(metavar="TASK", help="A task or an anchor.")],
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Take out any task or anchor, as if it had never been there. The steps after it are taught again."""
    from parsp_mm.report.terminal import print_run
    from parsp_mm.store.folder import RunFolder
    from parsp_mm.store.restoring import require_consent
    from parsp_mm.studies.stream import changing
    from parsp_mm.training import forgetting

    run = RunFolder.open(folder)
    require_consent(run.record.setup.method["name"], trust_code)
    forgetting.require_forgettable(run, name)
    with changing(folder, model, device, trust_code) as course:
        forgetting.forget(course, name)
    print_run(course.run, folder)


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs on one base model, in any order.")],
    out: Annotated[Path, typer.Option(metavar="NEW", help="A new folder for the merged run.")],
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Make one run of several that were taught apart. No rows are needed."""
    from parsp_mm.report.terminal import print_run
    from parsp_mm.studies.apart import merge_folders

    print_run(merge_folders(folders, out, model, device, trust_code), out)
