"""`parsp init`: a commented config for the user's own files."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from parsp_mm.data.examples import Example
from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.files import write_text

TEST_MARK = re.compile(r"[-_. ]?(?<![a-z])test(?![a-z])", re.IGNORECASE)
WORDS_OF_A_LABEL = 8
TRAIN_MARK = re.compile(r"[-_. ]?(?<![a-z])train(?![a-z])", re.IGNORECASE)


def write_starter(template: str, files: Sequence[Path], out: Path) -> None:
    """Each file is a task, in this order. One with `test` in its name is scored for the task of the same name."""
    require(not out.exists(), f"{out} exists; choose another file with --out")
    tests = {_task_name(file): file for file in files if TEST_MARK.search(file.stem)}
    trains = [file for file in files if file not in tests.values()]
    names = [_task_name(file) for file in trains]
    for name in (*names, *tests):
        require(names.count(name) == 1, f"the task '{name}' needs one file to train on, and has {names.count(name)}")
    lines, media = [], set()
    for name, file in zip(names, trains, strict=True):
        folder = {"format": "label-folders"} if file.is_dir() else {}
        parts = (file, tests[name]) if name in tests else (f"{file}#0-80%", f"{file}#80-100%")
        task = Task(name, *parts, format=folder.get("format"))
        task.digests()
        rows = task.rows("train")
        media |= {kind for row in rows for kind, _ in row.files if kind != "video"}
        paths = [Path(os.path.relpath(part, out.parent)).as_posix() for part in parts]
        keys = {"name": name, "train": paths[0], "test": paths[1], **folder, **_metric_for(rows)}
        listed = "\n    ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())
        lines.append(f"  # {len(rows)} rows to train on, {len(task.rows('test'))} to score.\n  - {listed}")
    require(len(media) < 2, "these files hold both pictures and sounds, and no supported model takes both")
    # The template has a section for each kind of row, and then the rest.
    sections = dict(part.split("\n", 1) for part in template.split("#: ")[1:])
    write_text(out, sections[media.pop() if media else "text"] + sections["all"] + "\n".join(lines) + "\n")


def _metric_for(rows: Sequence[Example]) -> dict[str, str]:
    """Only where exact match would be wrong."""
    if any(row.is_document for row in rows):
        return {"metric": "nll"}
    if any("tool_calls" in turn for row in rows for turn in row.messages):
        return {"metric": "tool-calls"}
    if any(
        len(question.answer.split()) > WORDS_OF_A_LABEL for row in rows if row.messages for question in row.questions()
    ):
        return {"metric": "rouge-l"}
    if all(row.has_place and not row.answer for row in rows):
        if any(row.heatmap for row in rows):
            return {"metric": "affordance"}
        return {"metric": "grounding" if all(row.box for row in rows) else "nll"}
    return {"metric": "vqa"} if all(row.image and row.answers for row in rows) else {}


def _task_name(file: Path) -> str:
    return TRAIN_MARK.sub("", TEST_MARK.sub("", file.stem)).strip("-_. ") or file.resolve().parent.name
