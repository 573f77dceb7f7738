"""An answer that is the letter or the number of an option becomes that option."""

import re
from collections.abc import Iterable, Iterator
from string import ascii_lowercase
from typing import Any

from parsp_mm import ParspError, Source
from parsp_mm.errors import require

from .cells import text_in
from .columns import OPTION
from .layouts import plain_name

Row = tuple[str, dict[str, Any]]
"""Where it is from, and its fields. Options that have a column each are under `options`, by that column's name."""

LETTER = re.compile(r"\(?([A-Za-z])[).]?")
NUMBER = re.compile(r"([0-9]{1,9})(\.0)?")


def with_chosen_options(rows: Iterable[Row], source: Source) -> Iterator[Row]:
    """What a number counts from is settled for the whole file, so rows wait from the first that has options."""
    waiting: list[Row] = []
    for where, row in rows:
        if waiting or "choices" in row:
            waiting.append((where, row))
        else:
            yield where, row
    asked = [(where, row) for where, row in waiting if row.get("choices") and "answer" in row]
    for _, row in asked:
        row["answer"] = _by_letter(row, text_in("answer", row["answer"]))
    _by_number(asked, source)
    in_columns = [(where, row) for where, row in asked if "options" in row]
    if in_columns and not any(row["answer"] in row["choices"] for _, row in in_columns):
        where, row = in_columns[0]
        require(
            not source.asks,
            f"{where}: the answer '{row['answer']}' is in none of the columns {', '.join(row['options'])}. If those "
            f"are no options, set ignore_columns: [{', '.join(row['options'])}].",
        )
        for _, row in in_columns:
            del row["choices"]
    yield from waiting


def _by_letter(row: dict[str, Any], answer: str) -> str:
    if answer in row["choices"]:
        return answer
    by_name = {plain_name(name): text for name, text in row.get("options", {}).items() if not name.strip().isdigit()}
    if not (letter := LETTER.fullmatch(answer)):
        return by_name.get(plain_name(answer)) or answer
    # Where the model is shown the letters, a letter is the answer.
    is_shown = all(re.match(r"\(?[A-Za-z][).:]", choice) for choice in row["choices"])
    if is_shown or re.search(rf"(?<!\S)\(?{letter[1]}[).:] ", str(row.get("prompt"))):
        return answer
    return dict(zip(ascii_lowercase, _cells(row), strict=False)).get(letter[1].lower()) or answer


def _by_number(rows: list[Row], source: Source) -> None:
    counted = [(where, row, int(found[1])) for where, row in rows if (found := NUMBER.fullmatch(row["answer"]))]
    if "first_option" not in source.options and (
        any(row["answer"] not in row["choices"] and not NUMBER.fullmatch(row["answer"]) for _, row in rows)
        or all(any(re.match(rf"\(?{row['answer']}\b", one) for one in row["choices"]) for _, row, _ in counted)
    ):
        return
    first = _first_number(counted, source)
    for where, row, number in counted:
        if not (chosen := dict(enumerate(_cells(row), start=first)).get(number)):
            raise ParspError(f"{where}: the answer {row['answer']} is neither an option nor the number of one")
        row["answer"] = chosen


def _first_number(counted: list[tuple[str, dict[str, Any], int]], source: Source) -> int:
    if (given := str(source.options.get("first_option", ""))) or not counted:
        require(given in ("", "0", "1"), f"{source.location}: the option first_option is 0 or 1, not '{given}'")
        return int(given or 0)
    if any(number == 0 for _, _, number in counted):
        return 0
    if any(number == len(_cells(row)) for _, row, number in counted):
        return 1
    where, row, number = counted[0]
    if (named := OPTION.fullmatch(plain_name(next(iter(row.get("options", [""])))))) and named[2].isdigit():
        return int(named[2])
    from_0, from_1 = (dict(enumerate(_cells(row), start=first)).get(number) for first in (0, 1))
    require(
        not source.asks or from_0 is None,
        f"{where}: the answer {number} is '{from_1}' if options are numbered from 1, and '{from_0}' if from 0. No row "
        "settles which. Set options: {first_option: 1}, or 0.",
    )
    return 0


def _cells(row: dict[str, Any]) -> list[str]:
    """The options in their places, with those left blank."""
    return list(row["options"].values() if "options" in row else row["choices"])
