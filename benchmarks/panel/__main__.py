"""`python -m benchmarks.panel`: run streams, and add each result to one JSON file with its commit and settings."""

import json
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from parsp_mm.errors import require, unknown

from ..harness import show
from ..kept_results import RESULTS, current_commit, keep_result, read_results
from .contenders import CONTENDERS, serves
from .streams import SCREENED_TASKS, STREAMS

KEPT = RESULTS / "panel.json"
IDENTITY = ("stream", "model", "split", "tasks", "seed", "contender", "settings")


def main(
    streams: Annotated[list[str] | None, typer.Argument(help="By default all of them.")] = None,
    contender: Annotated[list[str] | None, typer.Option(help=", ".join(CONTENDERS))] = None,
    model: Annotated[str | None, typer.Option(help="In place of the stream's own.")] = None,
    split: Annotated[str, typer.Option(help="validation or test.")] = "validation",
    seed: Annotated[list[int] | None, typer.Option()] = None,
    screening: Annotated[bool, typer.Option("--screening", help="Only each stream's first tasks.")] = False,
    tasks: Annotated[int | None, typer.Option(help="Only so many of them.")] = None,
    assignments: Annotated[list[str] | None, typer.Option("--set", help="Such as method.stiffness=30.")] = None,
    out: Path = KEPT,
) -> None:
    """A baseline's result that the file already has is not run again."""
    settings: dict[str, dict[str, Any]] = {"method": {}, "training": {}}
    for key, _, value in (one.partition("=") for one in assignments or []):
        part, _, name = key.partition(".")
        require(part in settings, unknown("part", part, settings))
        settings[part][name] = yaml.safe_load(value)
    for name, who, number in product(streams or STREAMS, contender or ["parsp"], seed or [0]):
        require(name in STREAMS, unknown("stream", name, STREAMS))
        require(who in CONTENDERS, unknown("contender", who, CONTENDERS))
        stream = STREAMS[name](split, number)
        count = tasks or (SCREENED_TASKS.get(name) if screening else None)
        stream = replace(stream.first(count), model=model or stream.model)
        identity = name, Path(stream.model).name, split, len(stream.tasks), number, who, assignments or []
        result = dict(zip(IDENTITY, identity, strict=True))
        is_kept = any(result.items() <= old.items() for old in read_results(out))
        if who != "parsp" and (is_kept or not serves(who, name, stream)):
            continue
        started = time.process_time()
        figures = CONTENDERS[who](stream, number, settings) | {"cpu_seconds": time.process_time() - started}
        show("panel", result | {key: value for key, value in figures.items() if key not in ("learned", "kept")})
        keep_result(out, result, _rounded(figures) | {"commit": current_commit()})


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 3))


if __name__ == "__main__":
    typer.run(main)
