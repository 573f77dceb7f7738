"""Records of an Excel workbook, with each cell as its sheet shows it."""

import io
import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from parsp_mm.console import notice
from parsp_mm.errors import ParspError, first_line, require, unknown

from .cells import Unreadable
from .files import check_archive, check_growth, read_bytes
from .records import IsHeader, Record
from .tables import ROWS_ABOVE_HEADER, Cells, note_title, places, under_header

# openpyxl tells of these two only if it holds a whole sheet as objects, and then without the formulas' values.
MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
NEVER_CALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
BYTES_PER_CELL = 8


def workbook_records(path: Path, is_header: IsHeader, name: str, *, every_row: bool) -> Iterator[Record]:
    """Of the sheet of that name, or else of the one that has the columns needed."""
    sheets = _sheets(path, name)
    headers = {title: at for title, rows in sheets.items() if (at := _header_at(rows, is_header)) is not None}
    if len(headers) > 1:
        raise ParspError(
            f"{path}: the sheets {', '.join(headers)} all hold rows; name one, as in {path}#{min(headers)}"
        )
    if not (title := next(iter(headers or sheets), "")):
        return iter(())
    rows, at = sheets.pop(title), headers.get(title)
    if at is None:
        # For the caller to say which column is missing.
        where, cells = max(rows[:ROWS_ABOVE_HEADER], key=lambda row: sum(map(bool, row[1])))
        return iter([(where, dict.fromkeys(filter(None, cells)))])
    if sheets:
        notice(f"{path}: the sheet {title} is read, and not {', '.join(sheets)}")
    note_title(path, (cell for _, cells in rows[: max(0, at)] for cell in cells if cell))
    width = max(len(cells) for _, cells in rows)
    check_growth(path, BYTES_PER_CELL * width * len(rows))
    where, header = rows[at] if at >= 0 else (str(path), [])
    return under_header((where, header + [""] * (width - len(header))), rows[at + 1 :], every_row=every_row)


def _header_at(rows: list[Cells], is_header: IsHeader) -> int | None:
    """-1 if the columns are named by their places."""
    first = [cells for _, cells in rows[:ROWS_ABOVE_HEADER]]
    if is_header(places(max(map(len, first)))):
        return -1
    return next((at for at, cells in enumerate(first) if is_header(cells)), None)


def _sheets(path: Path, name: str) -> dict[str, list[Cells]]:
    """Those that are not empty."""
    import openpyxl

    content = io.BytesIO(read_bytes(path))
    try:
        # It warns of styles and extensions that it does not know, none of which holds a value.
        with ZipFile(content) as archive, warnings.catch_warnings(action="ignore"):
            check_archive(path, archive)
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            titles = {sheet.title.strip().lower(): sheet for sheet in book.worksheets}
            require(not name or name.lower() in titles, f"{path}: {unknown('sheet', name, book.sheetnames)}")
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            found = {one.title: _rows(path, one, archive) for one in ([titles[name.lower()]] if name else shown)}
    except ParspError:
        raise
    except Exception as error:  # From the archive, the XML parser or the library.
        raise ParspError(
            f"{path}: not a readable workbook ({first_line(error)}). Save it as .xlsx, without a password."
        ) from error
    return {title: rows for title, rows in found.items() if rows}


def _rows(path: Path, sheet: Any, archive: ZipFile) -> list[Cells]:
    from openpyxl.utils import column_index_from_string, coordinate_to_tuple

    # Some writers state a wrong size.
    sheet.reset_dimensions()
    rows, count = [], 0
    for cells in islice(sheet.iter_rows(), 2**20):
        rows.append([_shown(cell) for cell in cells])
        if len(rows) % 256 == 0:
            check_growth(path, BYTES_PER_CELL * count)
        count += len(cells)

    def put(row: int, column: int, text: str) -> None:
        rows[row] += [""] * (column + 1 - len(rows[row]))
        rows[row][column] = text

    markup = archive.read(sheet._worksheet_path)
    for cell in NEVER_CALCULATED.findall(markup):
        row, column = coordinate_to_tuple(cell.decode())
        put(row - 1, column - 1, Unreadable("a formula that was never calculated; open the workbook and save it"))
    for letters, top, bottom in MERGED.findall(markup):
        column, covered = column_index_from_string(letters.decode()) - 1, range(int(top), min(int(bottom), len(rows)))
        check_growth(path, BYTES_PER_CELL * (count := count + len(covered) * (column + 1)))
        for row in covered:
            # A row that holds nothing else is only the lower part of a tall one.
            if any(rows[row]) and column < len(above := rows[int(top) - 1]):
                put(row, column, above[column])
    filled = [at for at, cells in enumerate(rows) if any(cells)]
    kept = range(filled[0], filled[-1] + 1) if filled else ()
    return [(f"{path}, sheet {sheet.title}, row {at + 1}", rows[at] or [""]) for at in kept]


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return Unreadable(f"the error {value}")
    if value is None or isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value or ""))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    # Leading zeros, fixed decimals and percentages are part of what was typed.
    if form := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
        whole, decimals, percent = form[1], form[2] or "", form[3]
        width = len(whole) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
