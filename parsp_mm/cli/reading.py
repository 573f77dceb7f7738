"""Commands that read a user's files, and need no run."""

import json
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from parsp_mm.cli.options import Device, Format, TaskKeys, app, task_from
from parsp_mm.console import notice
from parsp_mm.data.examples import Example


@app.command()
def init(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="A file, folder or glob for each task.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path("config.yaml"),
    layout: Format = None,
    assignments: TaskKeys = None,
) -> None:
    """Write a commented config for your own files. One with `test` in its name holds its task's test rows."""
    from parsp_mm.studies.config_file import with_assignments
    from parsp_mm.studies.starter import write_starter

    keys = with_assignments({"format": layout} if layout else {}, assignments or [])
    write_starter(resources.files("parsp_mm.configs").joinpath("starter.txt").read_text("utf-8"), files, out, keys)
    print(out)
    notice(f"Next: parsp run {out} --out runs/{out.stem}")


@app.command()
def data(
    file: Annotated[str, typer.Argument(help="A file, folder or glob; with --set dataset=NAME, a split.")],
    layout: Format = None,
    assignments: TaskKeys = None,
) -> None:
    """Print the rows as they are understood, as JSON Lines. Loads no model."""
    task = task_from(assignments, is_checked=False, name=Path(file).name or "rows", train=file, format=layout)
    _print_rows(task.rows("train"))


@app.command()
def questions(
    file: Annotated[str, typer.Argument(help="A document, or a folder or glob of them.")],
    writer: Annotated[str | None, typer.Option(metavar="MODEL", help="A chat model that writes them.")] = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    device: Device = "auto",
) -> None:
    """Print the questions that a document is studied by, or with --writer model-written ones to learn beside it."""
    from parsp_mm.registry import studies

    task = task_from(assignments, is_checked=False, name=Path(file).name or "rows", train=file, format=layout)
    _print_rows(studies.get("questions")(task.rows("train"), writer, device))


def _print_rows(rows: Iterable[Example]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    sys.stdout.writelines(f"{encode(example.to_dict())}\n" for example in rows)
