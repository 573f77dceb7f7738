"""A user's own rows, from a file or a hub data set: a prompt, an answer, and optionally choices or media."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from parsp_mm import Example, ParspError, Source, register_format
from parsp_mm.errors import naming, require, unknown

from .layouts import media_path, plain_name
from .records import Record, csv_records, hub_records, json_records, parquet_records

Reader = Callable[[Path, Callable[[list[str]], bool]], list[Record]]

READERS: dict[str, Reader] = {
    "jsonl": json_records,
    "ndjson": json_records,
    "json": json_records,
    "csv": csv_records,
    "tsv": csv_records,
    "txt": csv_records,
    "parquet": parquet_records,
}
CORNERS = ("x1", "y1", "x2", "y2")
# A field's own name, then the names that stand for it when that is absent.
NAMES = {
    "prompt": ("prompt", "question", "input", "text", "sentence"),
    "answer": ("answer", "label", "output", "target", "completion", "response"),
    "instruction": ("instruction",),
    "choices": ("choices",),
    "image": ("image",),
    "audio": ("audio",),
    "messages": ("messages",),
    "answers": ("answers",),
    "answer_type": ("answer_type",),
    "box": ("box",),
    "point": ("point",),
    "heatmap": ("heatmap",),
    **{corner: (corner,) for corner in CORNERS},
    "group": ("group",),
}
# Beside text alone, a column of one of these names is something else.
WITH_IMAGES = ("answers", "answer_type", "box", "point", "heatmap", *CORNERS)


@register_format("auto")
def read_own_rows(source: Source) -> list[Example]:
    """By the file's ending, or from the hub."""
    if source.dataset:
        _check(source, options=["subset"])
        return _examples(hub_records(source.dataset, source.options.get("subset"), source.location), source, Path())
    path = Path(source.location)
    ending = path.suffix.lower().lstrip(".")
    require(
        ending in READERS or not path.is_file(),
        f"{path}: cannot tell the format from the ending. Save it as JSONL, JSON, CSV or Parquet, or set `format`.",
    )
    return _read_file(READERS.get(ending, json_records), source)


def _read_file(reader: Reader, source: Source) -> list[Example]:
    _check(source, options=[])
    path = Path(source.location)
    records = reader(path, lambda names: _is_complete(_candidates(names, source.columns)))
    return _examples(records, source, path.resolve().parent)


for _name in ("jsonl", "json", "csv", "parquet"):
    register_format(_name)(partial(_read_file, READERS[_name]))


def _check(source: Source, options: list[str]) -> None:
    for name in source.columns:
        require(name in NAMES, f"{source.location}: columns: {unknown('field', name, NAMES)}")
    source.check(options=options)


def _candidates(names: Iterable[str], columns: Mapping[str, str]) -> dict[str, list[str]]:
    """For each field, the columns that could hold it."""
    names = list(names)
    claimed = {plain_name(column) for column in columns.values()}
    found = {}
    for field, (own, *others) in NAMES.items():
        free = names if field in columns else [name for name in names if plain_name(name) not in claimed]
        exact = [name for name in free if plain_name(name) == plain_name(columns.get(field, own))]
        found[field] = exact if exact or field in columns else [name for name in free if plain_name(name) in others]
    unasked = {"group", *(() if found["image"] else WITH_IMAGES)} - columns.keys()
    return found | {field: [] for field in unasked}


def _is_complete(found: Mapping[str, list[str]]) -> bool:
    has_input = any(found[field] for field in ("prompt", "instruction", "image", "audio"))
    has_answer = any(found[field] for field in ("answer", "answers", "box", "point", "heatmap", "x1"))
    return bool(found["messages"] or (has_input and has_answer))


def _examples(records: list[Record], source: Source, folder: Path) -> list[Example]:
    examples, known = [], {}
    for where, row in records:
        require(isinstance(row, dict), f"{where}: expected named columns such as `prompt` and `answer`")
        if (names := tuple(row)) not in known:
            known[names] = _match_columns(where, names, source.columns)
        examples.append(_example(where, {field: row[name] for field, name in known[names].items()}, folder))
    return examples


def _match_columns(where: str, names: tuple[str, ...], columns: Mapping[str, str]) -> dict[str, str]:
    found = _candidates(names, columns)
    listed = ", ".join(repr(name[:40]) for name in names)
    for field, column in columns.items():
        require(bool(found[field]), f"{where}: no column '{column}' (found {listed})")
    for field, candidates in found.items():
        require(len(candidates) < 2, f"{where}: {' and '.join(candidates)} could each be the {field}; set `columns`")
    missing = "answer" if any(found[field] for field in ("prompt", "image", "audio")) else "prompt"
    require(
        _is_complete(found),
        f"{where}: no column '{missing}' (found {listed}). Name yours with `columns`, or a layout with `format`.",
    )
    return {field: candidates[0] for field, candidates in found.items() if candidates}


def _example(where: str, row: dict[str, Any], folder: Path) -> Example:
    if row.get("messages") and not row.get("answer"):
        row |= _from_messages(where, row["messages"])
    prompt, answer, instruction = (_text(where, name, row.get(name)) for name in ("prompt", "answer", "instruction"))
    image, audio, heatmap = (_media(where, name, row.get(name), folder) for name in ("image", "audio", "heatmap"))
    if not (prompt or image or audio):
        prompt, instruction = instruction, ""
    # A decimal comma, unless it could mark thousands.
    corners = [re.sub(r"^(\d+),(?!\d{3}$)(\d+)$", r"\1.\2", _text(where, name, row.get(name))) for name in CORNERS]
    others: dict[str, Any] = {
        **{name: _texts(where, name, row.get(name)) for name in ("choices", "answers")},
        **{name: _text(where, name, row.get(name)) for name in ("answer_type", "group")},
        "box": _numbers(row.get("box")) or (corners if any(corners) else None),
        "point": _numbers(row.get("point")),
    }
    with naming(where):
        return Example(
            prompt, answer, instruction=instruction, image=image, audio=audio, heatmap=heatmap, origin=where, **others
        )


def _numbers(value: Any) -> Any:
    """A list; in a table's cell, numbers with any brackets and separators."""
    return (re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value) or None


def _text(where: str, field: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ParspError(f"{where}: the {field} must be text, not a {type(value).__name__}")
    if value is None or value != value:
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    require(not re.search(r"[\ud800-\udfff]", text), f"{where}: the {field} holds half of a Unicode character")
    return text


def _texts(where: str, field: str, value: Any) -> list[str]:
    """A list; in a table's cell, a JSON list or texts separated by `|`."""
    if isinstance(value, str):
        try:
            value = json.loads(value, parse_int=str, parse_float=str) if value.startswith("[") else value.split("|")
        except json.JSONDecodeError:
            raise ParspError(f'{where}: write the {field} as a|b or as ["a", "b"], not {value}') from None
    require(value is None or isinstance(value, list), f"{where}: the {field} must be a list")
    entries = (entry.get("answer", entry) if isinstance(entry, dict) else entry for entry in value or [])
    return [text for entry in entries if (text := _text(where, field.removesuffix("s"), entry))]


def _media(where: str, field: str, value: Any, folder: Path) -> Path | None:
    if not (cell := value if isinstance(value, dict | bytes) else _text(where, field, value)):
        return None
    path = media_path(where, cell, folder)
    require(path.is_file(), f"{where}: the {field} {path} does not exist")
    return path


def _from_messages(where: str, messages: Any) -> dict[str, Any]:
    is_chat = isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    roles = [str(message.get("role")).strip().lower() for message in messages] if is_chat else []
    require(
        roles in (["user", "assistant"], ["system", "user", "assistant"]),
        f"{where}: messages must be one user turn and one assistant turn, after an optional system turn",
    )
    fields = ("instruction", "prompt", "answer")[-len(roles) :]
    return {field: message.get("content") for field, message in zip(fields, messages, strict=True)}
