"""What one cell holds: text, a list, numbers or a file."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from parsp_mm.errors import ParspError, require

from .records import with_numbers

HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


class Unreadable(str):
    """What is wrong with a cell. It matters only if its column is used."""


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, list | dict) else value is None or value != value


def structured(field: str, value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(value) if value.strip() else None
    raise ParspError(f"the {field} must be a list, or one written as JSON")


def objects_in(value: Any) -> Any:
    """As `structured`, for a cell that may as well hold text."""
    if isinstance(value, str) and re.match(r"""(\[\s*)?\{\s*["']""", value):
        with suppress(ParspError):
            return structured("cell", value)
    return value


def json_text(value: Any) -> str:
    return json.dumps(with_numbers(value), ensure_ascii=False, default=str)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def truth_in(value: Any) -> bool | None:
    """None if it is neither true nor false."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def weight_in(value: Any) -> Any:
    """A number, or true or false."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value.lower())
    return value


def seconds_in(field: str, value: Any) -> float:
    found = re.fullmatch(r"(\d+(?:[.,]\d*)?(?:e-?\d+)?)s?", str(value).strip())
    if found is None:
        raise ParspError(f"the {field} {value!r} is not in seconds")
    return float(found[1].replace(",", "."))


def numbers_in(value: Any) -> Any:
    """A list; in a table's cell, numbers with any brackets and separators."""
    return (re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value) or None


def whole_text(field: str, text: str) -> str:
    if not text.isascii() and HALF_A_CHARACTER.search(text):
        raise ParspError(f"the {field} holds half of a Unicode character")
    return text


def text_in(field: str, value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, Unreadable):
            raise ParspError(f"the {field} holds {value}")
        if isinstance(value, list | dict | bytes):
            raise ParspError(f"the {field} must be text, not a {type(value).__name__}")
        value = "" if is_empty(value) else str(value).lower() if isinstance(value, bool) else str(value)
    text = whole_text(field, value.strip())
    # In a text of several lines, such as code, the first one's indentation means something.
    return re.sub(r"\A\s*\n", "", value.rstrip()) if "\n" in text else text


def answer_in(value: Any, prompt: Any) -> str:
    """One line of code keeps its indentation too. A line's end, in it or in its prompt, tells it from a label."""
    text = text_in("answer", value)
    is_indented = isinstance(value, str) and value.startswith(("  ", "\t")) and "\n" not in text
    if is_indented and (value.endswith("\n") or str(prompt).rstrip(" ").endswith("\n")):
        return str(value.rstrip().rpartition("\n")[2])
    return text


def texts_in(field: str, value: Any) -> list[str]:
    """A list; in a table's cell, a JSON list or texts separated by `|`."""
    if isinstance(value, str) and not value.startswith(("[", '{"', "{'")):
        value = value.split("|")
    elif isinstance(value, str):
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except json.JSONDecodeError:
            value = structured(field, value)
    if isinstance(value, dict) and "text" in value and "label" not in value:
        value = value["text"] if isinstance(value["text"], list) else [value["text"]]
    elif isinstance(value, dict):
        pairs = zip(value["label"], value["text"], strict=False) if "text" in value else value.items()
        value = [f"{label}. {text_in(field, text)}" for label, text in pairs if text is not None]
    require(value is None or isinstance(value, list), f"the {field} must be a list")
    return [text for entry in value or [] if (text := text_in(field.removesuffix("s"), _entry(field, entry)))]


def _entry(field: str, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    if field == "choices" and entry.keys() == {"label", "text"}:
        return f"{entry['label']}. {entry['text']}"
    return entry.get("answer", entry.get("text", entry)) if field == "answers" else entry


def cells_in(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "['", "[[", "[]")):
        value = structured("files", value)
    return [one for one in (value if isinstance(value, list) else [value]) if not is_empty(one)]
