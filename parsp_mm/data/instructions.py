"""Which of a run's instructions new rows are to be asked with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.conversations import heading, text_of
from parsp_mm.data.examples import Example
from parsp_mm.data.locations import Location
from parsp_mm.data.task import SPLITS, Task, as_locations
from parsp_mm.errors import require


def as_taught(task: Task, scored: Sequence[Mapping[str, Any]]) -> Task:
    """With the instruction and choices that all its scored rows have, which a column or a format may have given."""
    shared = {}
    for key in ("instruction", "choices"):
        if scored and scored[0].get(key) and all(row.get(key) == scored[0][key] for row in scored):
            shared[key] = scored[0][key]
    return replace(task, **shared)


def with_instruction(task: Task, rows: Sequence[Example], taught: Sequence[Task]) -> Task:
    """That of the task whose file this is, or the one that all tasks have. Where they differ, the user must say."""
    instructions = {one.instruction for one in taught} - {""}
    bare = [row for row in rows if not (row.is_blank or row.instruction or row.text or _says(row, instructions))]
    candidates = [one for one in taught if _paths(one) & _paths(task)] or taught
    # Rows with choices of their own keep them.
    lacks_choices = not task.choices and any(not row.choices for row in bare)
    wordings = {heading(one.instruction, one.choices if lacks_choices else ()) for one in candidates}
    if not bare or not any(wordings):
        return task
    listed = "; ".join(f"{one.name}: {heading(one.instruction, one.choices)[:60]!r}" for one in candidates[:5])
    require(
        len(wordings) == 1,
        f"{bare[0].origin} has no instruction, and the run's tasks were taught with different ones ({listed}). "
        "Say whose rows these are with --task NAME, or ask them as they are with --set instruction=.",
    )
    notice(f"The rows are asked as those of '{candidates[0].name}' were: {wordings.pop()[:200]!r}")
    return replace(task, instruction=candidates[0].instruction, choices=task.choices or candidates[0].choices)


def _says(row: Example, instructions: set[str]) -> bool:
    return any(one in text for one in instructions for text in (row.prompt, *map(text_of, row.messages)))


def _paths(task: Task) -> set[Path]:
    locations = (text for split in SPLITS for text in as_locations(getattr(task, split)))
    return {Path(Location.parse(text).path).resolve() for text in locations}
