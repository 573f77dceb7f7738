"""What one cell holds: text, a list, numbers or a file."""

import json
import re
from pathlib import Path
from typing import Any

from parsp_mm.errors import ParspError, require

from .chats import structured
from .layouts import media_path


def seconds_in(field: str, value: Any) -> float:
    require(
        bool(re.fullmatch(r"\d+([.,]\d*)?(e-?\d+)?", str(value).strip())), f"the {field} {value!r} is not in seconds"
    )
    return float(str(value).replace(",", "."))


def numbers_in(value: Any) -> Any:
    """A list; in a table's cell, numbers with any brackets and separators."""
    return (re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value) or None


def text_in(field: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ParspError(f"the {field} must be text, not a {type(value).__name__}")
    if value is None or value != value:
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).rstrip()
    require(not re.search(r"[\ud800-\udfff]", text), f"the {field} holds half of a Unicode character")
    # In a text of several lines, such as code, the first one's indentation means something.
    return re.sub(r"\A\s*\n", "", text) if "\n" in text.lstrip() else text.lstrip()


def texts_in(field: str, value: Any) -> list[str]:
    """A list; in a table's cell, a JSON list or texts separated by `|`."""
    if isinstance(value, str):
        try:
            value = json.loads(value, parse_int=str, parse_float=str) if value.startswith("[") else value.split("|")
        except json.JSONDecodeError:
            value = structured(field, value)
    if isinstance(value, dict):
        pairs = zip(value["label"], value["text"], strict=False) if {"label", "text"} <= value.keys() else value.items()
        value = [f"{label}. {text_in(field, text)}" for label, text in pairs if text is not None]
    require(value is None or isinstance(value, list), f"the {field} must be a list")
    entries = (entry.get("answer", entry) if isinstance(entry, dict) else entry for entry in value or [])
    return [text for entry in entries if (text := text_in(field.removesuffix("s"), entry))]


def cells_in(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "['")):
        value = structured("files", value)
    return [
        one
        for one in (value if isinstance(value, list) else [value])
        if isinstance(one, dict | bytes) or text_in("file", one)
    ]


def file_in(field: str, cell: Any, folder: Path) -> Path:
    path = media_path(f"the {field}", cell, folder)
    require(path.is_file(), f"the {field} {path} does not exist")
    return path
