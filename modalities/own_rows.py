"""A user's own rows, from files or a hub data set: prompts with answers, conversations, or documents."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from parsp_mm import Example, ParspError, Source, register_format
from parsp_mm.console import notice
from parsp_mm.data.conversations import MAX_DEPTH
from parsp_mm.data.locations import matches
from parsp_mm.data.media.cache import as_file
from parsp_mm.errors import require

from . import documents
from .arrow_tables import hub_records, parquet_records
from .cells import texts_in, without_nulls
from .choices import Row, with_chosen_options
from .columns import INPUTS, Columns, check_columns, is_header, match
from .examples import example_from
from .fields import fields_of
from .files import ending_of, is_visible, read_text
from .layouts import visible_files
from .leftovers import Leftovers
from .records import Record, json_records, with_numbers
from .tables import csv_records, possible_headers, tab_counts
from .workbooks import workbook_records
from .wrappers import unwrapped

FORMAT_OF = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["xlsx", "xlsm"], "xlsx"),
    "parquet": "parquet",
    **dict.fromkeys(documents.ENDINGS, "document"),
}
CONTAINERS = {list, dict}
OPTIONS = ("first_option", "lists")


@register_format("auto")
def read_own_rows(source: Source) -> list[Example]:
    """By each file's ending, or from the hub."""
    if not source.dataset:
        return _read_files(None, source)
    source.check(options=["subset", *OPTIONS])
    records = hub_records(source.dataset, source.options.get("subset"), source.location)
    return _Reading(source).examples([(map(_unpadded, records), Path())])


def _read_files(layout: str | None, source: Source) -> list[Example]:
    files = _files(layout, source)
    has_sheets = all(own == "xlsx" for own in files.values())
    source.check(options=["media", *OPTIONS], parts=[source.part] if has_sheets else [])
    return _Reading(source).examples((_records(path, own, source), _root(path, source)) for path, own in files.items())


for _name, _layout in (("jsonl", "json"), *((one, one) for one in FORMAT_OF.values())):
    register_format(_name)(partial(_read_files, _layout))


def _files(layout: str | None, source: Source) -> dict[Path, str]:
    """Each with its format. A folder stands for its documents, and a glob for whatever it matches."""
    found, place = matches(source.location), Path(source.location)
    require(bool(found), f"{place}: no such file")
    if found == [place] and not place.is_dir():
        own = layout or _format_of(place, source)
        require(
            bool(own),
            f"{place}: cannot tell the format from the ending. Save rows as JSONL, JSON, CSV, XLSX or Parquet, and a "
            "document as text, Markdown, HTML, PDF or DOCX; or set `format`.",
        )
        return {place: own}
    require(layout in (None, "document") or not place.is_dir(), f"{place} is a folder; name its files, as in {place}/*")
    visible = [one for one in found if one == place or is_visible(Path(one.name))]
    paths = chain.from_iterable(visible_files(one, "**/*") if one.is_dir() else [one] for one in visible)
    formats = {path: _format_of(path, source) for path in paths}
    if not place.is_dir():
        files = {path: layout or own for path, own in formats.items() if layout or own}
    else:
        files = {path: own for path, own in formats.items() if own == "document"}
    left = [path for path in formats if path not in files]
    endings = ", ".join(f"{count} {ending}" for ending, count in Counter(path.suffix for path in left).most_common(5))
    if place.is_dir() and not layout:
        # Its tables may well be a task's training and test rows.
        require(
            len(left) <= len(files) and not any(formats[path] for path in left),
            f"{place} is a folder, and holds other files than documents ({endings}). Name a file in it or a glob, give "
            "its layout as `format`, or set format: document to read its documents alone.",
        )
    require(bool(files), f"{place}: no file there holds rows or a document" + (f" ({endings})" if left else ""))
    if left:
        notice(f"{place}: files of other kinds are left out ({endings})")
    return files


def _format_of(path: Path, source: Source) -> str:
    if ending_of(path) != "txt":
        return FORMAT_OF.get(ending_of(path), "")
    # Spreadsheets save tables under this ending too.
    text = read_text(path)
    headers = (names for number, _, names in possible_headers(text) if number == 0 or len(names) > 1)
    is_table = any(is_header(names, source) for names in headers) or tab_counts(text) in ({1}, {2}, {3})
    return "csv" if is_table or source.columns or not source.needs_answers else "document"


def _root(path: Path, source: Source) -> Path:
    """What a file's media are relative to."""
    folder = path.resolve().parent / Path(source.options.get("media", "")).expanduser()
    require(folder.is_dir(), f"{path}: the option media names {folder}, which is no folder")
    return folder


def _records(path: Path, layout: str, source: Source) -> Iterable[Record]:
    has_columns, every_row = partial(is_header, source=source), not source.needs_answers
    if layout == "json":
        return json_records(path, has_columns)
    if layout == "csv":
        return csv_records(path, has_columns, every_row=every_row)
    if layout == "xlsx":
        return workbook_records(path, has_columns, source.part, every_row=every_row)
    if layout == "parquet":
        return map(_unpadded, parquet_records(path))
    if (text := documents.document_text(path)).strip():
        return [(str(path), {"text": text})]
    notice(f"{path} is empty, and left out")
    return []


def _unpadded(record: Record) -> Record:
    """An Arrow table gives each turn and call the keys of all of them, as nulls."""
    return record[0], {name: without_nulls(one) if isinstance(one, list) else one for name, one in record[1].items()}


class _Reading:
    """Of one split."""

    def __init__(self, source: Source) -> None:
        check_columns(source)
        self.source, self.leftovers = source, Leftovers(source)
        self.columns: dict[tuple[str, ...], Columns] = {}
        self.left_out: dict[str, list[str]] = {}
        self.faults: list[ParspError] = []

    def examples(self, files: Iterable[tuple[Iterable[Record], Path]]) -> list[Example]:
        examples = []
        for records, folder in files:
            for where, row in with_chosen_options(self._rows(records), self.source):
                try:
                    examples.append(self._example(where, row, folder))
                except (ParspError, RecursionError) as error:
                    raise _placed(error, where) from None
        if self.faults and not self.columns:
            raise self.faults[0]
        self.leftovers.report()
        for reason, places in self.left_out.items():
            notice(f"{self.source.location}: rows left out, since {reason}: {len(places)}, first {places[0]}")
        return examples

    def _rows(self, records: Iterable[Record]) -> Iterator[Row]:
        named = self.source.columns.values()
        for start, whole in records:
            where, is_object = start, isinstance(whole, dict)
            try:
                is_flat = is_object and CONTAINERS.isdisjoint(map(type, whole.values()))
                for where, record in [(start, whole)] if is_flat else unwrapped(start, whole, self.leftovers, named):
                    if not self.source.needs_answers:
                        yield where, self._request(where, record, whole if is_object and where == start else record)
                    elif reason := _reason_to_leave_out(row := self._fields(record), record):
                        self.left_out.setdefault(reason, []).append(where)
                    else:
                        yield where, row
            except (ParspError, RecursionError) as error:
                raise _placed(error, where) from None

    def _columns(self, record: dict[str, Any]) -> Columns:
        if (names := tuple(record)) not in self.columns:
            self.columns[names] = match(names, self.source)
        return self.columns[names]

    def _fields(self, record: dict[str, Any]) -> dict[str, Any]:
        return fields_of(record, self._columns(record), self.source, self.leftovers)

    def _request(self, where: str, record: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Each row is to get a line of its own, even one that lacks the columns, so long as some row has them."""
        try:
            self._columns(record)
        except ParspError as error:
            self.faults.append(_placed(error, where))
            return {"record": _as_json(own)}
        return self._fields(record) | {"weight": 1, "record": _as_json(own)}

    def _example(self, where: str, row: dict[str, Any], folder: Path) -> Example:
        if "record" not in row:
            return example_from(row, folder, self.leftovers, origin=where)
        if row.keys().isdisjoint({*INPUTS, "messages", "text", "completion"}):
            return Example(origin=where, record=row["record"])
        return example_from(row, folder, self.leftovers, origin=where, record=row["record"])


def _reason_to_leave_out(row: dict[str, Any], record: dict[str, Any]) -> str:
    if "weight" in row and not row["weight"]:
        return "they are marked as bad or have no weight"
    if "answer" not in row and "context" in row and "answers" in record and not texts_in("answers", record["answers"]):
        return "their passage does not answer them"
    return ""


def _placed(error: Exception, where: str) -> ParspError:
    return ParspError(f"{where}: {error if isinstance(error, ParspError) else f'nested over {MAX_DEPTH} levels deep'}")


def _as_json(record: dict[str, Any]) -> dict[str, Any]:
    """A file's bytes become its place in the cache."""
    text = json.dumps(with_numbers(record), default=lambda one: str(as_file(one) if isinstance(one, bytes) else one))
    return dict(json.loads(text, parse_constant=lambda _: None))
