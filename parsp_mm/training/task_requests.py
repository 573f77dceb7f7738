"""What a client must send for each task, without any of the task's rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError
from parsp_mm.model.backbone import Backbone
from parsp_mm.store.record import Entry
from parsp_mm.store.stored_rows import example_from, last_predictions
from parsp_mm.training.course import Course

PROMPT, OPTIONS = "YOUR PROMPT", ("YOUR OPTION", "ANOTHER")
ROWS_READ = 64


def rows_of(course: Course, entry: Entry) -> Sequence[Example]:
    """Some of them, from wherever they are still to be had."""
    with suppress(ParspError):
        if stored := last_predictions(course.run, entry.name):
            return [example_from(row, course.run) for row in stored[:: -(-len(stored) // ROWS_READ)]]
        task = course.scorer.known.get(entry.name) or entry.task()
        if task.digest("train") == entry.digests["train"]:
            return task.rows("train")[:: -(-len(task.rows("train")) // ROWS_READ)]
    return []


def request_for(backbone: Backbone, entry: Entry, rows: Sequence[Example]) -> dict[str, Any] | None:
    """It has what all the rows have in common. None for documents, which are not asked."""
    first = (
        rows[0]
        if rows
        else Example(instruction=entry.settings.get("instruction", ""), choices=entry.settings.get("choices", ()))
    )
    if first.text:
        return None

    def shared(value: Any, of: Any, otherwise: Any) -> Any:
        return value if not value or all(of(row) == value for row in rows) else otherwise

    tools = shared(first.tools, lambda row: row.tools, [{"type": "function", "function": {"name": "YOUR TOOL"}}])
    if first.messages:
        has_system = first.messages[0]["role"] in ("system", "developer")
        own = first.messages[0] | {"content": "YOUR SYSTEM TEXT"}
        system = (
            [shared(first.messages[0], lambda row: row.messages[:1] and row.messages[0], own)] if has_system else []
        )
        instruction = entry.settings.get("instruction", "")
        parts = [
            *({"type": kind} for kind, _ in first.files),
            {"type": "text", "text": f"{instruction}\n{PROMPT}".lstrip()},
        ]
        media = {name: getattr(first, name) for name in ("images", "audios", "videos")}
        example = Example(messages=[*system, {"role": "user", "content": parts}], **media)
    else:
        instruction = shared(first.instruction, lambda row: row.instruction, "YOUR INSTRUCTION")
        example = replace(
            first,
            prompt=PROMPT,
            instruction=instruction,
            choices=shared(first.choices, lambda row: row.choices, OPTIONS),
        )
    try:
        turns = backbone.prompter.request(backbone.worded(example))
    except ParspError:
        # Wording a place needs its picture, which may be gone.
        turns = backbone.prompter.request(example)
    for part in (part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]):
        if part["type"] != "text":
            part[part["type"]] = f"YOUR {part['type'].upper()} FILE"
    return {"messages": turns, **({"tools": list(tools)} if tools else {})}
