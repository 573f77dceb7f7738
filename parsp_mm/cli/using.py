"""Commands that use a stored run's model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from parsp_mm.cli.options import After, Device, Format, Metric, Model, Run, TaskKeys, Trust, app, resumable, task_from
from parsp_mm.console import console, notice

Limit = Annotated[int, typer.Option(min=1, help="The longest that an answer may be.")]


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
    from parsp_mm.registry import metrics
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

    example = with_checked_media(Example(prompt, image=image, audio=audio, request=request))
    course = Course.open(folder, model, device, trust_code, after)
    if show_prompt:
        notice(course.backbone.render(example))
    prediction = course.predict(example, max_new_tokens)
    if request in ("box", "affordance") and prediction.box is None:
        notice("The answer names no place in this model's convention.")
    print(json.dumps([round(value, 1) for value in prediction.box]) if prediction.box else prediction.text.strip())


@app.command()
@resumable()
def predict(
    folder: Run,
    rows: Annotated[str, typer.Option("--input", metavar="FILE", help="Rows, which need no answers.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, and go on from what it holds.")] = None,
    max_new_tokens: Limit = 128,
    layout: Format = None,
    assignments: TaskKeys = None,
    after: After = None,
    model: Model = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Answer a file of rows, as JSON Lines with a `prediction` each."""
    from parsp_mm.training.course import Course
    from parsp_mm.training.predicting import predictions, write_predictions

    task = task_from(assignments, is_checked=False, name=Path(rows).name, test=rows, format=layout)
    examples = task.requests()
    course = Course.open(folder, model, device, trust_code, after)
    if out:
        write_predictions(course, task, examples, max_new_tokens, out)
        return print(out)
    for row in predictions(course, task, examples, max_new_tokens):
        print(json.dumps(row, ensure_ascii=False), flush=True)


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
    turns: list[dict[str, Any]] = []
    console.print("> ", end="")
    for line in sys.stdin:
        if line.strip() == "/new":
            turns = []
        elif line.strip():
            turns.append({"role": "user", "content": line.strip()})
            turns.append({"role": "assistant", "content": streamed_reply(course, turns, max_new_tokens), "weight": 0})
        console.print("> ", end="")
