"""What the commands have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parsp_mm.console import notice
from parsp_mm.errors import require

if TYPE_CHECKING:
    from parsp_mm.data.task import Task

app = typer.Typer(
    help="Teach a pretrained model one task after another without forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Model = Annotated[str | None, typer.Option(help="Where the base model is, if it has moved.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 and so on; spread uses all GPUs.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Run the Python files that the run folder names.")]
Metric = Annotated[str | None, typer.Option(help="By default accuracy, or what documents, calls or boxes need.")]
Format = Annotated[str | None, typer.Option("--format", help="A native layout; by default the file's ending decides.")]
TaskKeys = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any key of a task, such as columns.prompt=text.")
]
After = Annotated[str | None, typer.Option(metavar="TASK", help="The model as it was after this task, or `base`.")]
ConfigName = Annotated[str, typer.Argument(help="A YAML file, or the name of a packaged config.")]
ConfigKeys = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key, such as method.lr=3e-4.")
]


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        notice("Interrupted. Every finished task is stored, and the same command goes on from here.")
        raise typer.Exit(130) from None


def task_from(assignments: list[str] | None, *, is_checked: bool = True, **given: Any) -> "Task":
    """A task from options, with its rows read and checked."""
    from parsp_mm.data.metric_choice import default_metric
    from parsp_mm.studies.config import parse_task
    from parsp_mm.studies.config_file import assign, parse_assignment

    keys: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for assignment in assignments or []:
        keys = assign(keys, *parse_assignment(assignment))
    task = parse_task(keys, "task", Path())
    if is_checked and "metric" not in keys and (metric := default_metric(task)) != task.metric:
        task = replace(task, metric=metric)
    require(not is_checked or bool(task.digests()), "no file was named")
    return task
