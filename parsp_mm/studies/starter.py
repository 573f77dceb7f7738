"""`parsp init`: a commented config for the user's own files."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.examples import Source
from parsp_mm.data.metric_choice import suited_metric
from parsp_mm.data.task import Task, sharing_reads
from parsp_mm.errors import ParspError, require
from parsp_mm.files import write_text
from parsp_mm.registry import formats, metrics
from parsp_mm.studies.config import parse_task

TEST_MARK = re.compile(r"[-_. ]?(?<![a-z])test(?![a-z])", re.IGNORECASE)
TRAIN_MARK = re.compile(r"[-_. ]?(?<![a-z])train(?![a-z])", re.IGNORECASE)
WILDCARD = re.compile(r"[*?]")
LABEL_FOLDERS = "label-folders"
DOCUMENTS_SCORED = 200
Keys = dict[str, Any]


def write_starter(template: str, files: Sequence[Path], out: Path, given: Mapping[str, Any] = {}) -> None:
    """Each file is a task, in this order, with the keys `given`. One with `test` in its name is only scored."""
    require(not out.exists(), f"{out} exists; choose another file with --out")
    entries, media = [], set()
    for name, train, test in _paired(files):
        layout = {"format": LABEL_FOLDERS} if _has_label_folders(train) else {}
        with sharing_reads():
            keys, summary, task = _planned(
                {"name": name, "train": str(train), "test": test and str(test), **layout, **given}
            )
        media |= {kind for row in task.rows("train") for kind, _ in row.files if kind != "video"}
        notice(f"{name}: {summary}")
        entries.append(f"  # {summary}\n  - {_as_yaml(keys, out.parent)}\n")
    require(len(media) < 2, "these files hold both pictures and sounds, and no supported model takes both")
    # The template has a section for each kind of row, and then the rest.
    sections = dict(part.split("\n", 1) for part in template.split("#: ")[1:])
    write_text(out, sections[media.pop() if media else "text"] + sections["all"] + "".join(entries))


def _paired(files: Sequence[Path]) -> list[tuple[str, Path, Path | None]]:
    tests = [file for file in files if TEST_MARK.search(_stem(file))]
    trains = [file for file in files if file not in tests]
    names, tested = list(map(_task_name, trains)), list(map(_task_name, tests))
    for name in (*names, *tested):
        require(names.count(name) == 1, f"the task '{name}' needs one file to train on, and has {names.count(name)}")
        require(tested.count(name) < 2, f"the task '{name}' has {tested.count(name)} files of test rows; name one")
    return [
        (name, file, tests[tested.index(name)] if name in tested else None)
        for name, file in zip(names, trains, strict=True)
    ]


def _planned(keys: Keys) -> tuple[Keys, str, Task]:
    """The task's keys in full, a sentence about them, and its rows."""
    keys, task = _divided(keys)
    if "metric" in keys:
        task.digests()
    metric, count = keys.get("metric") or suited_metric(task)[0], len(task.rows("train"))
    keys = keys | {"metric": metric}
    if keys["test"]:
        return keys, f"Trains on {count} rows, and scores {len(task.rows('test'))} by {metric}.", task
    if not all(row.is_document for row in task.rows("train")) or not metrics.get(metric).is_loss:
        return keys, f"Trains on all rows ({count}), so it is not scored unless you name a test file.", task
    limit = {"max_test_rows": DOCUMENTS_SCORED} if count > DOCUMENTS_SCORED else {}
    summary = f"Learns all documents ({count}). They are also scored, which shows only how well their text is kept."
    return keys | {"test": keys["train"]} | limit, summary, task


def _divided(keys: Keys) -> tuple[Keys, Task]:
    """With a fifth of the rows held out, if it has no test file."""
    if not keys["test"]:
        shares = keys | {"train": f"{keys['train']}#0-80%", "test": f"{keys['train']}#80-100%"}
        # A file may have too few rows to divide. Any other fault shows again when it is read whole.
        with suppress(ParspError):
            task = parse_task(shares, "task", Path())
            # The facts of a document that is held out would never be learned.
            if not any(row.is_document for row in (*task.rows("train"), *task.rows("test"))):
                return shares, task
    return keys, parse_task(keys, "task", Path())


def _has_label_folders(folder: Path) -> bool:
    """Not a folder of documents that has their pictures in it."""
    if not folder.is_dir():
        return False
    labels = [row.answer for row in formats.get(LABEL_FOLDERS)(Source(location=str(folder)))]
    others = sum(path.is_file() for path in folder.rglob("[!.]*")) - len(labels)
    return len(labels) > others and (len(set(labels)) > 1 or not others)


def _as_yaml(keys: Keys, folder: Path) -> str:
    paths = {
        split: Path(os.path.relpath(keys[split], folder)).as_posix()
        for split in ("train", "validation", "test")
        if isinstance(keys.get(split), str)
    }
    shown = {key: value for key, value in (keys | paths).items() if value is not None}
    return "\n    ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in shown.items())


def _stem(file: Path) -> str:
    """A glob is named after its folder."""
    if file.is_dir():
        return Path(os.path.abspath(file)).name  # noqa: PTH100
    return _stem(file.parent) if WILDCARD.search(file.name) and not file.exists() else file.stem


def _task_name(file: Path) -> str:
    return TRAIN_MARK.sub("", TEST_MARK.sub("", _stem(file))).strip("-_. ") or file.resolve().parent.name
