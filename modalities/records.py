"""Records: named values with the place they came from. Here, those of JSON. Values stay the text that was typed."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.errors import ParspError

from .files import read_text

Record = tuple[str, Any]
"""Where it is from, and its content."""
IsHeader = Callable[[list[str]], bool]
"""Whether these names are the columns of a whole row."""

# Beside a list of rows, these hold for each of them.
SHARED = ("system", "instruction", "tools", "choices")


class Number(str):
    """A number in JSON, as it was typed."""


def with_numbers(value: Any) -> Any:
    """For what is passed on as JSON, such as a tool's arguments."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_numbers(inner) for inner in value]
    # Python refuses to read a whole number of thousands of digits.
    return json.loads(value) if isinstance(value, Number) and len(value) < 1000 else value


def json_values(path: Path) -> Iterator[Record]:
    """Every top-level value, so JSON and JSON Lines are the same thing."""
    text, name = read_text(path), str(path)
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
    start = re.compile(r"[^\s\ufeff]")
    position, line, counted = 0, 1, 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise ParspError(f"{path}, line {line}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ParspError(f"{path}, line {line}: the JSON is nested too deeply") from None
        if counted > len(text) // 2:
            # The text gives way to the rows as they are read.
            text, position, counted = text[counted:], position - counted, 0
        yield f"{name}, line {line}", value


def json_records(path: Path, is_header: IsHeader) -> Iterator[Record]:
    values = json_values(path)
    first = list(islice(values, 2))
    rows = first[0][1] if len(first) == 1 else None
    if isinstance(rows, dict) and not is_header(list(rows)):
        rows = _rows_within(path, rows)
    if not isinstance(rows, list):
        return chain(first, values)
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))


def _rows_within(path: Path, wrapper: dict[str, Any]) -> list[Any] | None:
    """As in {"data": [...]}."""
    shared = {key: wrapper[key] for key in SHARED if key in wrapper}
    others = {key: inner for key, inner in wrapper.items() if key not in shared}
    lists = [key for key, inner in others.items() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
    # A list of turns is part of one row.
    if len(lists) != 1 or "role" in others[lists[0]][0]:
        return None
    rows = others.pop(lists[0])
    if others:
        notice(f"{path}: what stands beside its rows is left out: {', '.join(others)}")
    return [shared | row if isinstance(row, dict) else row for row in rows]
