"""Records of a table with a header, and the tables of delimited text."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from parsp_mm.console import notice
from parsp_mm.errors import ParspError, require

from .files import read_text
from .records import IsHeader, Record

Cells = tuple[str, list[str]]
"""Where a row is, and its cells."""

DELIMITERS = ",;\t|"
ROWS_ABOVE_HEADER = 20

# The default of 128 kB is less than a long document.
csv.field_size_limit(max(csv.field_size_limit(), 2**30))


def places(width: int) -> list[str]:
    """The names of columns that have none."""
    return [f"#{place + 1}" for place in range(width)]


def note_title(where: object, above: Iterable[str]) -> None:
    if title := " ".join(above).strip(DELIMITERS + " \n"):
        notice(f"{where}: what stands above the header is left out: {title[:60]!r}")


def under_header(header: Cells, rows: Iterable[Cells], *, every_row: bool, advice: str = "") -> Iterator[Record]:
    """Without blank rows and repeats of the header, unless `every_row` is to be answered."""
    where, typed = header
    names = [name if name.strip() else place for name, place in zip(typed, places(len(typed)), strict=True)]
    require(len(set(names)) == len(names), f"{where}: two columns have the same name")
    width, repeats, blanks = len(names), [], []
    for where, cells in rows:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise ParspError(f"{where}: {len(cells)} cells under {width} columns{advice}")
            if not cells:
                # An empty line is a row only in a single column, and not at the file's end.
                blanks += [(where, {names[0]: ""})] if every_row and width == 1 else []
                continue
            cells = (cells + [""] * width)[:width]
        if every_row or (cells != typed and "".join(cells).strip()):
            yield from blanks
            blanks.clear()
            yield where, dict(zip(names, cells, strict=True))
        elif cells == typed:
            repeats.append(where)
    if repeats:
        notice(f"{repeats[0]}: the header is repeated, and left out ({len(repeats)} in all)")


def csv_records(path: Path, is_header: IsHeader, *, every_row: bool = False) -> Iterator[Record]:
    """The header is the first row that names the columns needed, which also settles the delimiter."""
    text = read_text(path)
    if not (candidates := possible_headers(text)):
        return iter(())
    widest = max(candidates[: len(DELIMITERS)], key=lambda candidate: len(candidate[2]))
    number, delimiter, header = next((found for found in candidates if is_header(found[2])), widest)
    if is_header(places(len(header))):
        number, header = number - 1, places(len(header))
    elif not is_header(header):
        # For the caller to say which column is missing.
        return iter([(f"{path}, line {number + 1}", dict.fromkeys(header))])
    else:
        note_title(path, islice(_lines(text), number))
    return under_header(
        (f"{path}, line {number + 1}", header),
        csv_rows(path, text, delimiter, skipped=number + 1),
        every_row=every_row,
        advice=f"; quote any cell that contains {delimiter!r}",
    )


def possible_headers(text: str) -> list[tuple[int, str, list[str]]]:
    """Each of the first lines under each delimiter."""
    return [
        (number, delimiter, next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(islice(_lines(text), ROWS_ABOVE_HEADER))
        for delimiter in sorted(DELIMITERS, key=lambda mark: mark != "\t")
        if line.strip()
    ]


def headless_rows(path: Path, width: int) -> list[Cells]:
    """For a layout without a header. The delimiter is the one that best fits the first row."""
    text = read_text(path)
    widths = {mark: len(next(csv.reader(_lines(text.lstrip()), delimiter=mark), [])) for mark in DELIMITERS}
    delimiter = min(DELIMITERS, key=lambda mark: widths[mark] - width if widths[mark] >= width else math.inf)
    rows = [(where, cells) for where, cells in csv_rows(path, text, delimiter) if "".join(cells).strip()]
    return [(where, cells if "".join(cells[width:]).strip() else cells[:width]) for where, cells in rows]


def csv_rows(path: Path, text: str, delimiter: str, skipped: int = 0) -> Iterator[Cells]:
    quote = None if delimiter == "\t" and _has_bare_quotes(text, skipped) else '"'
    lines, line, name = islice(_lines(text), skipped, None), skipped + 1, str(path)
    del text
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield f"{name}, line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ParspError(f"{path}, line {line}: a quotation mark is not closed where it should be ({error})") from None


def tab_counts(text: str, skipped: int = 0) -> set[int]:
    return {line.count("\t") for line in islice(_lines(text), skipped, None) if line.strip()}


def _has_bare_quotes(text: str, skipped: int) -> bool:
    """Many programs write tab-separated lines with no quoting, so that a quotation mark is only text."""
    cells = (cell.strip() for line in islice(_lines(text), skipped, None) if '"' in line for cell in line.split("\t"))
    is_unquoted = any(cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*"', cell) for cell in cells)
    return is_unquoted and len(tab_counts(text, skipped)) == 1


def _lines(text: str) -> Iterator[str]:
    """The text gives way to the rows as they are read."""
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        text, start = (text[end:], 0) if end > len(text) // 2 else (text, end)
