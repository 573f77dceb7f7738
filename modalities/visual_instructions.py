"""The files of CoIN, UCIT and MLLM-CL: LLaVA's conversations to train on, and whole prompts to be tested on."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .layouts import expecting, json_value, media_path
from .own_rows import read_own_rows


@register_format("visual-instructions")
def read_visual_instructions(source: Source) -> list[Example]:
    source.check(options=["media", "references"])
    path, options = Path(source.location), dict(source.options)
    references = options.pop("references", None)
    with expecting(path, "a list of rows"):
        rows = json_value(path)
        if "conversations" in rows[0]:
            return read_own_rows(replace(source, options=options))
    accepted = _references(path.parent / references, rows) if references else [[] for _ in rows]
    folder = path.parent / Path(options.get("media", "")).expanduser()
    return [
        _example(f"{path}, row {number}", row, own, folder)
        for number, (row, own) in enumerate(zip(rows, accepted, strict=True), start=1)
    ]


def _example(where: str, row: Any, accepted: list[str], folder: Path) -> Example:
    with expecting(where, "a test row with its text and answer"):
        answer = accepted or row.get("answer_bbox") or row["answer"]
        return Example(
            row["text"],
            "" if isinstance(answer, list) else str(answer),
            answers=answer if isinstance(answer, list) else (),
            answer_type=row.get("answer_type") or "",
            image=media_path(where, row["image"], folder) if row.get("image") else None,
            origin=where,
        )


def _references(path: Path, rows: list[Any]) -> list[list[str]]:
    """Captions go by a row's place, from 1, and TextVQA's answers by its picture and its question."""
    found: dict[object, list[str]] = defaultdict(list)
    with expecting(path, "COCO's captions or TextVQA's answers"):
        if "annotations" in (content := json_value(path)):
            for one in content["annotations"]:
                found[int(one["image_id"])].append(one["caption"])
            keys: list[object] = list(range(1, len(rows) + 1))
        else:
            found |= {(one["image_id"], one["question"].lower()): one["answers"] for one in content["data"]}
            keys = [(Path(row["image"]).stem, row["text"].partition("\n")[0].lower()) for row in rows]
    for number, key in enumerate(keys, start=1):
        require(key in found, f"{path} has no answer for test row {number}")
    return [found[key] for key in keys]
