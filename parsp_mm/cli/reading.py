"""Commands that read a user's files, and load no model."""

import json
import sys
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from parsp_mm.cli.options import Format, TaskKeys, app, task_from
from parsp_mm.console import notice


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
    encode = json.JSONEncoder(ensure_ascii=False).encode
    sys.stdout.writelines(f"{encode(example.to_dict())}\n" for example in task.rows("train"))
