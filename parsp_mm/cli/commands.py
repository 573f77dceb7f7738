"""The command line. Results go to standard output, progress to standard error.

Commands import what they need when they run, so that `--help` and `parsp data` never wait for torch.
"""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parsp_mm import ranks
from parsp_mm.console import console, notice
from parsp_mm.errors import ParspError, require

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
Metric = Annotated[str | None, typer.Option(help="accuracy (the default), nll, vqa, grounding, wer and others.")]
Format = Annotated[str | None, typer.Option("--format", help="A native layout; by default the file's ending decides.")]
TaskKeys = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any key of a task, such as columns.prompt=text.")
]
ConfigName = Annotated[str, typer.Argument(help="A YAML file, or the name of a packaged config.")]
ConfigKeys = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key, such as method.lr=3e-4.")
]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        notice("Interrupted. Every finished task is stored, and the same command goes on from here.")
        raise typer.Exit(130) from None


@app.command()
def init(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="A file or folder of rows for each task.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path("config.yaml"),
) -> None:
    """Write a commented config for your own files. One with `test` in its name holds its task's test rows."""
    from parsp_mm.studies.starter import write_starter

    write_starter(resources.files("parsp_mm.configs").joinpath("starter.txt").read_text("utf-8"), files, out)
    print(out)
    notice(f"Next: parsp run {out} --out runs/{out.stem}")


@app.command()
@_resumable()
def run(
    config: ConfigName,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. The same command resumes it.")
    ] = None,
    assignments: ConfigKeys = None,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Only check the config and data, and estimate memory.")
    ] = False,
) -> None:
    """Learn a config's stream of tasks, or run its grid."""
    require(dry or out is not None, "say where the run goes: --out DIR")
    from parsp_mm.report.tables import print_table
    from parsp_mm.report.terminal import print_comparison, print_run
    from parsp_mm.studies.grid import dry_run, plan_runs, run_cells

    cells = plan_runs(config, assignments or [])
    if dry or out is None:
        return print_table(dry_run(cells, out))
    runs = run_cells(cells, out)
    if cells[0].folder:
        print_comparison(runs, out)
    else:
        print_run(runs[0], out)
    _print_notes(cells[0].config.notes, out)


@app.command()
def probe(
    config: ConfigName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and the scores go.")],
    assignments: ConfigKeys = None,
) -> None:
    """Measure how far a config's tasks use the same neurons."""
    from parsp_mm.registry import studies
    from parsp_mm.report.terminal import print_sections

    sections, notes = studies.get("probe")(config, assignments or [], out)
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
@_resumable()
def learn(
    folder: Run,
    name: Annotated[str, typer.Option(help="The new task's name.")],
    train: Annotated[str, typer.Option(metavar="FILE")],
    test: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    validation: Annotated[str | None, typer.Option(metavar="FILE", help="Rows for early stopping.")] = None,
    metric: Metric = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Add one task to a stored run. No old data is needed."""
    task = _task(assignments, name=name, train=train, test=test, validation=validation, metric=metric, format=layout)
    from parsp_mm.report.terminal import print_run
    from parsp_mm.studies.stream import learn_task

    print_run(learn_task(folder, task, model=model, device=device, trust_code=trust_code), folder)


@app.command("eval")
def evaluate(
    folder: Run,
    test: Annotated[str, typer.Option(metavar="FILE")],
    metric: Metric = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Score a stored run on other rows."""
    task = _task(assignments, name=Path(test).name, test=test, metric=metric, format=layout)
    from parsp_mm.model.evaluation import mean_score
    from parsp_mm.registry import metrics
    from parsp_mm.training.course import Course

    scored = Course.open(folder, model, device, trust_code).score_aside(task)
    details = metrics.get(task.metric)().summary(scored)
    print(json.dumps({"metric": task.metric, "score": mean_score(scored), "rows": len(scored), **details}))


@app.command()
def ask(
    folder: Run,
    prompt: str,
    image: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    audio: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    request: Annotated[str, typer.Option(help="short-answer; or box or affordance, printed in pixels.")] = "",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Also show all that the model reads.")] = False,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """One answer from a stored run."""
    from parsp_mm.data.examples import Example
    from parsp_mm.data.media_rows import with_checked_media
    from parsp_mm.training.course import Course

    example = with_checked_media(Example(prompt, image=image, audio=audio, request=request))
    course = Course.open(folder, model, device, trust_code)
    if show_prompt:
        notice(course.backbone.render(example))
    prediction = course.predict(example, max_new_tokens)
    if request in ("box", "affordance") and prediction.box is None:
        notice("The answer names no place in this model's convention.")
    print(json.dumps([round(value, 1) for value in prediction.box]) if prediction.box else prediction.text.strip())


@app.command()
def audit(folder: Run, model: Model = None, device: Device = "auto", trust_code: Trust = False) -> None:
    """Recompute a run's promises from what it stores. Exit status 1 if one is broken."""
    from parsp_mm.report.tables import print_table
    from parsp_mm.store.audit import audit_run

    found = audit_run(folder, model=model, device=device, trust_code=trust_code)
    print_table(found.table)
    for failure in found.failures:
        print(f"FAILED {failure}")
    if found.failures:
        raise typer.Exit(1)
    kept = f"Promises kept: {', '.join(found.promises)}." if found.promises else "This method makes no other promise."
    print(f"PASSED The weights are the base plus the stored deltas. {kept}")


@app.command()
def export(
    folder: Run,
    out: Annotated[Path, typer.Argument(help="A new folder for the checkpoint.")],
    after: Annotated[str | None, typer.Option(metavar="TASK", help="The model as it was after this task.")] = None,
    model: Model = None,
    trust_code: Trust = False,
) -> None:
    """Write a plain checkpoint with its processor."""
    from parsp_mm.store.exporting import export_model, require_free
    from parsp_mm.store.restoring import load_after

    require_free(out)
    export_model(load_after(folder, after, model, "cpu", trust_code), out)
    print(out)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("comparison"),
    against: Annotated[str | None, typer.Option(metavar="GROUP", help="What differences are taken from.")] = None,
) -> None:
    """Tables and plots of several runs side by side."""
    from parsp_mm.report.terminal import print_comparison
    from parsp_mm.store.folder import RunFolder, runs_in_grid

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
def data(
    file: Annotated[str, typer.Argument(help="A file or folder; with --set dataset=NAME, a split.")],
    layout: Format = None,
    assignments: TaskKeys = None,
) -> None:
    """Print the rows as they are understood, as JSON Lines. Loads no model."""
    for example in _task(assignments, name=Path(file).name or "rows", train=file, format=layout).rows("train"):
        print(json.dumps(example.to_dict(), ensure_ascii=False))


def _print_notes(notes: str | None, out: Path) -> None:
    if notes:
        print(f"\n{notes.replace('{out}', str(out)).rstrip()}")


def _task(assignments: list[str] | None, **given: str | None) -> "Task":
    """A task from options, with its rows read and checked."""
    from parsp_mm.studies.config import parse_task
    from parsp_mm.studies.config_file import assign, parse_assignment

    keys: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for assignment in assignments or []:
        keys = assign(keys, *parse_assignment(assignment))
    task = parse_task(keys, "task", Path())
    require(bool(task.digests()), "no file was named")
    return task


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
        console.print(f"error: {error}")
        sys.exit(2)
