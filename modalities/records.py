"""Files in, records out: named values with the place they came from. Values stay the text that was typed."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from parsp_mm.console import notice
from parsp_mm.data.text import decoded, task_encoding
from parsp_mm.errors import ParspError, first_line, require

Record = tuple[str, Any]
"""Where it is from, and its content."""

DELIMITERS = ",;\t|"
ROWS_ABOVE_HEADER = 20
MAX_BYTES = 2**32

# The default of 128 kB is less than a long document.
csv.field_size_limit(max(csv.field_size_limit(), 2**30))


class Number(str):
    """A number in JSON, as it was typed."""


def with_numbers(value: Any) -> Any:
    """For what is passed on as JSON, such as a tool's arguments."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_numbers(inner) for inner in value]
    return json.loads(value) if isinstance(value, Number) else value


def read_bytes(path: Path) -> bytes:
    require(path.exists(), f"{path}: no such file")
    require(not path.is_dir(), f"{path} is a folder; name a file in it, or give its layout as `format`")
    try:
        with path.open("rb") as file:
            unpack = compr[infer_compression(path.name.lower())]
            content: bytes = unpack(file, mode="rb").read(MAX_BYTES + 1) if is_compressed(path) else b""
            require(max(len(content), path.stat().st_size) <= MAX_BYTES, f"{path} holds over 4 GiB; split it")
            return content if is_compressed(path) else file.read()
    except ParspError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise ParspError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or first_line(error)}") from error


def is_compressed(path: Path) -> bool:
    return infer_compression(path.name.lower()) is not None


def ending_of(path: Path) -> str:
    return Path(path.stem if is_compressed(path) else path).suffix.lower().lstrip(".")


def read_text(path: Path) -> str:
    text = decoded(read_bytes(path), path, task_encoding.get())
    require("\0" not in text, f"{path}: not a text file; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def json_values(path: Path) -> Iterator[Record]:
    """Every top-level value, so JSON and JSON Lines are the same thing."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
    start = re.compile(r"[^\s\ufeff]")
    position, line, counted = 0, 1, 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ParspError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ParspError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield f"{path}, line {line}", value


def json_records(path: Path, is_header: Callable[[list[str]], bool]) -> list[Record]:
    values = list(json_values(path))
    if len(values) != 1:
        return values
    rows = values[0][1]
    if isinstance(rows, dict) and not is_header(list(rows)):
        # Rows wrapped in an object, as in {"data": [...]}.
        lists = [inner for inner in rows.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
        if len(lists) == 1 and (others := [key for key, inner in rows.items() if inner is not lists[0]]):
            notice(f"{path}: what stands beside its rows is left out: {', '.join(others)}")
        rows = lists[0] if len(lists) == 1 else rows
    if not isinstance(rows, list):
        return values
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1)]


def _has_bare_quotes(text: str) -> bool:
    """Many programs write tab-separated lines with no quoting, so that a quotation mark is only text."""
    lines = [line.split("\t") for line in text.split("\n") if line.strip()]
    cells = (cell.strip() for line in lines for cell in line)
    is_unquoted = any(cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*"', cell) for cell in cells)
    return is_unquoted and len(set(map(len, lines))) == 1


def csv_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank."""
    quote = None if delimiter == "\t" and _has_bare_quotes(text) else '"'
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ParspError(f"{path}, line {line}: a quotation mark is not closed where it should be ({error})") from None


def headless_rows(path: Path, width: int) -> list[tuple[str, list[str]]]:
    """For a layout without a header. The delimiter is the one that best fits the first row."""
    text = read_text(path)
    widths = {mark: len(next(csv.reader(io.StringIO(text.lstrip()), delimiter=mark), [])) for mark in DELIMITERS}
    delimiter = min(DELIMITERS, key=lambda mark: widths[mark] - width if widths[mark] >= width else math.inf)
    rows = csv_rows(path, text, delimiter)
    return [(where, cells if "".join(cells[width:]).strip() else cells[:width]) for where, cells in rows]


def csv_records(path: Path, is_header: Callable[[list[str]], bool]) -> list[Record]:
    """The header is the first row that names the columns needed, which also settles the delimiter."""
    lines = read_text(path).split("\n")
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines[:ROWS_ABOVE_HEADER])
        for delimiter in sorted(DELIMITERS, key=lambda mark: mark != "\t")
        if line.strip()
    ]
    if not candidates:
        return []
    widest = max(candidates[: len(DELIMITERS)], key=lambda candidate: len(candidate[2]))
    number, delimiter, header = next((found for found in candidates if is_header(found[2])), widest)
    places = [f"#{place + 1}" for place in range(len(header))]
    if is_header(places):
        number, header = number - 1, places
    elif title := " ".join(lines[:number]).strip(DELIMITERS + " "):
        notice(f"{path}: what stands above the header is left out: {title[:60]!r}")
    if not is_header(header):
        # For the caller to say which column is missing.
        return [(f"{path}, line {number + 1}", dict.fromkeys(header))]
    names = [name for name in header if name.strip()]
    require(len(set(names)) == len(names), f"{path}, line {number + 1}: two columns have the same name")
    records: list[Record] = []
    for where, cells in csv_rows(path, "\n" * (number + 1) + "\n".join(lines[number + 1 :]), delimiter):
        require(
            not any(cell.strip() for cell in cells[len(header) :]),
            f"{where}: {len(cells)} cells under {len(header)} columns; quote any cell that contains {delimiter!r}",
        )
        if cells != header:
            records.append((where, dict(zip(header, cells + [""] * len(header), strict=False))))
    return records


def whole_document(path: Path, _: Callable[[list[str]], bool]) -> list[Record]:
    return [(str(path), {"text": read_text(path)})]


def parquet_records(path: Path, _: Callable[[list[str]], bool]) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(pyarrow.BufferReader(read_bytes(path)))
    except (pyarrow.ArrowException, OSError) as error:
        raise ParspError(f"{path}: not a readable Parquet file: {first_line(error)}") from error
    if b"huggingface" in (table.schema.metadata or {}):
        import datasets

        return dataset_records(datasets.Dataset(table), str(path))
    return [(f"{path}, row {number}", row) for number, row in enumerate(table.to_pylist(), start=1)]


def hub_records(name: str, subset: str | None, split: str) -> list[Record]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The library raises a dozen unrelated kinds.
        # It wraps the real cause, such as a missing decoder, in an error that says nothing.
        causes = ": ".join(first_line(one) for one in (error, error.__cause__) if one)
        raise ParspError(f"cannot load split '{split}' of data set '{name}': {causes}") from error
    return dataset_records(dataset, f"{name}, {split}")


def dataset_records(dataset: Any, where: str) -> list[Record]:
    """Class labels come as their names, and an unlabelled row's as None."""
    labels = {column: feature.names for column, feature in dataset.features.items() if hasattr(feature, "int2str")}
    records = []
    for number, row in enumerate(dataset.with_format("arrow")[:].to_pylist(), start=1):
        named = {column: dict(enumerate(names)).get(row[column]) for column, names in labels.items()}
        records.append((f"{where}, row {number}", row | named))
    return records
