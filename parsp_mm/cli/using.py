"""Commands that use a stored run's model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from parsp_mm.cli.options import After, Device, Format, Metric, Model, Run, TaskKeys, Trust, app, resumable, task_from
from parsp_mm.console import console, notice, printable
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require, unknown
from parsp_mm.registry import metrics

Limit = Annotated[int, typer.Option(min=1, help="The longest that an answer may be.")]
AsTask = Annotated[
    str | None, typer.Option("--task", metavar="TASK", help="Ask as this task does: with its instruction and choices.")
]


@app.command("eval")
def evaluate(
    folder: Run,
    test: Annotated[str, typer.Option(metavar="FILE", help="Rows with their answers.")],
    metric: Metric = None,
    layout: Format = None,
    assignments: TaskKeys = None,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Score a stored run on other rows."""
    task = task_from(assignments, name=Path(test).name, test=test, metric=metric, format=layout)
    from parsp_mm.model.evaluation import mean_score
    from parsp_mm.training.course import Course

    scored = Course.open(folder, model, device, trust_code, after).score_aside(task)
    details = metrics.get(task.metric)().summary(scored)
    print(json.dumps({"metric": task.metric, "score": mean_score(scored), "rows": len(scored), **details}))


@app.command()
def ask(
    folder: Run,
    prompt: Annotated[str, typer.Argument(help="What the user says.")],
    image: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A picture to ask about.")] = None,
    audio: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A clip to ask about.")] = None,
    request: Annotated[str, typer.Option(help="short-answer; or box or affordance, printed in pixels.")] = "",
    name: AsTask = None,
    max_new_tokens: Limit = 128,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Also show all that the model reads.")] = False,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """One answer from a stored run."""
    from parsp_mm.data.examples import Example
    from parsp_mm.data.media_rows import with_checked_media
    from parsp_mm.training.course import Course
    from parsp_mm.training.predicting import answered, encoded

    task = Task("ask", **_keys_of(folder, name))
    example = task.as_asked(with_checked_media(Example(prompt, image=image, audio=audio, request=request)))
    instructed = [] if name else [one for one in _taught(folder) if one.instruction]
    if instructed and not any(one.instruction in prompt for one in instructed):
        notice(f"Asked with no instruction. To ask as a task does, name it, as in --task {instructed[0].name}.")
    course = Course.open(folder, model, device, trust_code, after)
    if show_prompt:
        notice(course.backbone.render(example))
    ((prediction, _),) = answered(course, [example], encoded(course, task, [example]), max_new_tokens)
    if example.request in ("box", "affordance") and prediction.box is None:
        notice("The answer names no place in this model's convention.")
    text = printable(prediction.text.strip()) if sys.stdout.isatty() else prediction.text.strip()
    print(json.dumps([round(value, 1) for value in prediction.box]) if prediction.box else text)


@app.command()
@resumable()
def predict(
    folder: Run,
    rows: Annotated[str, typer.Option("--input", metavar="FILE", help="Rows, which need no answers.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, and go on from what it holds.")] = None,
    name: AsTask = None,
    max_new_tokens: Limit = 128,
    layout: Format = None,
    assignments: TaskKeys = None,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Answer a file of rows, as JSON Lines: each row's own columns, a `prediction` and its `confidence`."""
    from parsp_mm.data.instructions import with_instruction
    from parsp_mm.training.course import Course
    from parsp_mm.training.predicting import as_line, predictions, write_predictions

    task = task_from(assignments, is_checked=False, name="rows", test=rows, format=layout, **_keys_of(folder, name))
    examples = task.requests()
    if not name and not any(one.startswith("instruction=") for one in assignments or ()):
        task = with_instruction(task, examples, _taught(folder))
    course = Course.open(folder, model, device, trust_code, after)
    if out:
        write_predictions(course, task, examples, max_new_tokens, out)
        return print(out)
    for row in predictions(course, task, examples, max_new_tokens):
        print(as_line(row), flush=True)


@app.command()
def chat(
    folder: Run,
    max_new_tokens: Limit = 512,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """A conversation in the terminal. /new starts another, and Ctrl-D ends it."""
    from parsp_mm.training.course import Course
    from parsp_mm.training.predicting import streamed_reply

    course = Course.open(folder, model, device, trust_code, after)
    require(not course.backbone.task_heads, "a classifier cannot chat")
    turns: list[dict[str, Any]] = []
    console.print("> ", end="")
    for line in sys.stdin:
        if line.strip() == "/new":
            turns = []
        elif line.strip():
            asked = [*turns, {"role": "user", "content": line.strip()}]
            try:
                reply = streamed_reply(course, asked, max_new_tokens)
                turns = [*asked, {"role": "assistant", "content": reply, "weight": 0}]
            except ParspError as error:
                notice(f"Not answered: {error}")
        console.print("> ", end="")


def _taught(folder: Path, *, with_anchors: bool = False) -> list[Task]:
    from parsp_mm.data.instructions import as_taught
    from parsp_mm.store.folder import RunFolder

    run = RunFolder.open(folder)
    entries = run.record.entries if with_anchors else run.record.tasks
    return [as_taught(entry.task(), run.predictions(entry.stage, entry.name)) for entry in entries]


def _keys_of(folder: Path, name: str | None) -> dict[str, Any]:
    """Those that decide how a task's rows are asked."""
    if name is None:
        return {}
    tasks = {task.name: task for task in _taught(folder, with_anchors=True)}
    require(name in tasks, unknown("task", name, tasks))
    # A metric that the user's own program registered is not known here.
    keys = ["instruction", "choices", "max_text_tokens", "cut", *["metric"] * (tasks[name].metric in metrics.entries())]
    return {key: getattr(tasks[name], key) for key in keys}
