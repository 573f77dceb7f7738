"""The command line. Results go to standard output, progress to standard error.

Commands import what they need when they run, so that `--help` and `parsp data` never wait for torch.
"""

import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from parsp_mm import ranks
from parsp_mm.cli import changing, exporting, reading, using  # noqa: F401
from parsp_mm.cli.options import (
    After,
    ConfigKeys,
    ConfigName,
    Device,
    Model,
    Run,
    Trust,
    app,
    resumable,
)
from parsp_mm.console import console, printable
from parsp_mm.errors import ParspError, require

SAVING_MEMORY = "Go on with a lower training.batch_size or max_tokens, or with training.gradient_checkpointing."


@app.command()
@resumable()
def run(
    config: ConfigName,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. The same command resumes it.")
    ] = None,
    assignments: ConfigKeys = None,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Only check the config and data, and estimate memory.")
    ] = False,
    parts: Annotated[
        int | None, typer.Option(metavar="N", help="Teach the tasks apart in so many runs, and merge those.")
    ] = None,
    part: Annotated[int | None, typer.Option(metavar="K", help="Of those, teach only this one, from 1.")] = None,
) -> None:
    """Learn a config's stream of tasks, or run its grid. Given a run folder, teach its stream again."""
    require(dry or out is not None, "say where the run goes: --out DIR")
    require(part is None or 0 < part <= (parts or 0), "--part K needs --parts N, with K from 1 to N")
    if parts is not None and out is not None and not dry:
        return _run_apart(config, assignments or [], out, [part] if part else range(1, parts + 1), parts)
    from parsp_mm.report.tables import print_table
    from parsp_mm.report.terminal import print_comparison, print_run
    from parsp_mm.studies.grid import dry_run, plan_runs, run_cells

    cells = plan_runs(config, assignments or [], out)
    if dry or out is None:
        return print_table(dry_run(cells, out))
    runs, failures = run_cells(cells, out)
    if not cells[0].folder:
        print_run(runs[0], out)
    elif runs:
        print_comparison(runs, out)
    require(not failures, f"{len(failures)} of {len(cells)} runs failed. {' '.join(failures)}")
    _print_notes(cells[0].config.notes, out)


def _run_apart(name: str, assignments: list[str], out: Path, numbers: Sequence[int], count: int) -> None:
    if len(numbers) > 1 and ranks.count() > 1:
        # The first process need not be the one that merges.
        numbers, sys.stdout = ranks.share(numbers), sys.__stdout__
        ranks.leave_launcher()
    from parsp_mm.report.terminal import print_run
    from parsp_mm.store.folder import RunFolder
    from parsp_mm.studies.apart import teach_apart
    from parsp_mm.studies.grid import plan_runs

    cell, *_ = plan_runs(name, assignments, out)
    require(not cell.folder, "a grid's runs are apart already; leave out --parts")
    if merged := teach_apart(cell.config, out, numbers, count):
        print_run(RunFolder.open(merged), merged)


@app.command()
def probe(
    config: ConfigName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and the scores go.")],
    assignments: ConfigKeys = None,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Measure how far the tasks of a config, or of a run folder, use the same neurons."""
    from parsp_mm.registry import studies
    from parsp_mm.report.terminal import print_sections

    stored = {"after": after, "model": model, "device": device, "trust_code": trust_code}
    sections, notes = studies.get("probe")(config, assignments or [], out, stored)
    print_sections(sections, out, ("overlap", "causal"))
    _print_notes(notes, out)


@app.command()
def join(
    config: ConfigName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")],
    assignments: ConfigKeys = None,
) -> None:
    """Make the model of a config's `join`: a speech encoder, a trained projector and a language model."""
    from parsp_mm.studies.grid import plan_runs
    from parsp_mm.studies.joining import join_model

    join_model(plan_runs(config, assignments or [])[0].config, out)
    print(out)


@app.command()
def audit(folder: Run, model: Model = None, device: Device = "auto", trust_code: Trust = False) -> None:
    """Recompute a run's promises from what it stores. Exit status 1 if one is broken."""
    from parsp_mm.report.tables import print_table
    from parsp_mm.store.audit import audit_run

    found = audit_run(folder, model=model, device=device, trust_code=trust_code)
    print_table(found.table)
    for note in found.notes:
        print(f"NOTE   {printable(note)}")
    for failure in found.failures:
        print(f"FAILED {printable(failure)}")
    if found.failures:
        raise typer.Exit(1)
    kept = f"Promises kept: {', '.join(found.promises)}." if found.promises else "This method makes no other promise."
    print(f"PASSED The weights are the base plus the stored deltas. {kept}")


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, folders of them, or probes.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("comparison"),
    against: Annotated[str | None, typer.Option(metavar="GROUP", help="What differences are taken from.")] = None,
) -> None:
    """Tables and plots of several runs side by side, or of how probes differ from the first of them."""
    from parsp_mm.registry import studies
    from parsp_mm.report.terminal import print_comparison, print_sections
    from parsp_mm.store.folder import RunFolder, runs_in_grid

    if (folders[0] / "probe.json").is_file():
        return print_sections(studies.get("probe-comparison")(folders, out), out, ("change",))
    paths = dict.fromkeys(path.resolve() for folder in folders for path in runs_in_grid(folder) or [folder])
    print_comparison([RunFolder.open(path) for path in paths], out, against)


@app.command()
def adapters() -> None:
    """List the registered adapters, and any plug-in that failed to import."""
    from parsp_mm import registry
    from parsp_mm.report.tables import print_table
    from parsp_mm.section import Table

    table = Table("adapters", ["model type", "adapter", "about"], [])
    for name, entry in registry.adapters.entries().items():
        table.rows.append([name, f"{entry.__module__}.{entry.__name__}", (entry.__doc__ or "").partition("\n")[0]])
    table.rows += [[name, "failed to import", error] for name, error in registry.adapters.failures.items()]
    print_table(table)


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    adapter: Annotated[str, typer.Option(help="auto, a registered name, or my_file.py:MyAdapter.")] = "auto",
    device: Device = "auto",
) -> None:
    """Prove that an adapter fits a model. Exit status 1 if it does not."""
    from parsp_mm.errors import ModelError
    from parsp_mm.training.checks.check import run_checks

    try:
        for claim in run_checks(model, None, adapter, device):
            print(f"ok     {claim}", flush=True)
    except ModelError as error:
        print(f"FAILED {error}")
        raise typer.Exit(1) from None


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the features. They can be made again.")] = False,
) -> None:
    """Show where the cache is and what it holds. PARSP_CACHE moves it, and PARSP_CACHE_GB limits its features."""
    from parsp_mm.data.media.cache import cache_folder, entries, limit_bytes, trim_features

    if clear:
        trim_features(0)
    print(cache_folder())
    for kind, note in (("features", f"of at most {limit_bytes() / 1e9:g}"), ("media", "taken out of data sets")):
        sizes = [state.st_size for state in entries(kind).values()]
        print(f"{kind}: {len(sizes)} files, {sum(sizes) / 1e9:.2f} GB {note}")


def _print_notes(notes: str | None, out: Path) -> None:
    if notes:
        print(printable(f"\n{notes.replace('{out}', str(out)).rstrip()}"))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Rows and answers can hold any character, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if ranks.index() > 0:
        sys.stdout = io.StringIO()
    try:
        app(prog_name="parsp")
    except ParspError as error:
        console.print(printable(f"error: {error}"))
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        console.print(f"error: out of memory. Every finished task is stored. {SAVING_MEMORY}")
        sys.exit(2)
