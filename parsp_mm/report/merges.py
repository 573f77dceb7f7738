"""What a merge cost each task, and which tasks conflict."""

from collections import defaultdict
from itertools import combinations
from typing import Any

from parsp_mm.console import quoted
from parsp_mm.hashing import digest
from parsp_mm.section import Cell, Section, Table
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import CONFLICTS

Row = dict[str, Any]

MOST_CONFLICTS = 10
OF_REQUEST = ("instruction", "prompt", "choices", "request", "tools", "image", "audio", "images", "audios", "videos")


def conflict_notes(run: RunFolder) -> list[str]:
    notes = [*_same_requests(run), *_like_requests(run)] if run.record.merge else []
    more = [f"There are {len(notes) - MOST_CONFLICTS} more conflicts."] * (len(notes) > MOST_CONFLICTS)
    return notes[:MOST_CONFLICTS] + more


def _same_requests(run: RunFolder) -> list[str]:
    """By their test rows."""
    assert run.record.merge
    asked: dict[str, dict[str, Row]] = defaultdict(dict)
    for step in run.record.merged:
        for row in (row for row in run.predictions(run.record.merged[-1].stage, step.name) if row.get("answer")):
            if row["weight"] and not row.get("messages"):
                asked[digest([row.get(key) for key in OF_REQUEST])][step.name] = row
    clashes: dict[tuple[str, str], list[tuple[Row, Row]]] = defaultdict(list)
    for rows in asked.values():
        for first, second in combinations(rows, 2):
            is_same = rows[first]["answer"].strip().lower() == rows[second]["answer"].strip().lower()
            if not is_same and run.record.merge.were_apart(first, second):
                clashes[first, second].append((rows[first], rows[second]))
    return [
        f"Conflict: {first} and {second} want different answers to the same requests: {len(pairs)} of their test rows. "
        f"{quoted(pairs[0][0].get('prompt'))} is {quoted(pairs[0][0]['answer'])} in one, "
        f"and {quoted(pairs[0][1]['answer'])} in the other."
        for (first, second), pairs in clashes.items()
    ]


def _like_requests(run: RunFolder) -> list[str]:
    corrections = {task.name for task in run.record.tasks if task.settings["corrects"]}

    def label(name: str, text: str) -> str:
        return f"a label of {name}" if name in corrections else f"{quoted(text)} of {name}"

    return [
        f"Conflict: {one['share']:.0%} of the requests made up for {label(one['task'], one['label'])} "
        f"get {label(one['other_task'], one['other_label'])}."
        for one in (run.rows(CONFLICTS) if run.can_read(CONFLICTS) else ())
    ]


def merge(run: RunFolder) -> Section | None:
    if (merged := run.record.merge) is None:
        return None
    scores = run.record.scores[run.record.merged[-1].stage]
    rows: list[list[Cell]] = [
        [
            step.name,
            ", ".join(str(at) for at, names in enumerate(merged.parts.values(), start=1) if step.name in names),
            merged.scores_apart.get(step.name),
            scores.get(step.name),
        ]
        for step in run.record.merged
        if not step.is_default
    ]
    text = (
        f"{len(merged.parts)} runs were taught apart and merged. In the tables of scores, a task's row is the model of "
        "its own run, and only the row of the last is the merged model."
    )
    table = Table("merge", ["task or anchor", "from run", "test rows in its own run", "test rows merged"], rows)
    return Section("The merge", text, tables=[table])
