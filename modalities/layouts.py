"""What the readers of native layouts have in common."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal
from unicodedata import normalize

from parsp_mm import ParspError, Source
from parsp_mm.data.media.cache import as_file
from parsp_mm.errors import first_line, require

from .arrow_tables import hub_records, parquet_records
from .files import is_visible
from .records import Record, json_values

FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


@contextmanager
def expecting(where: object, what: str) -> Iterator[None]:
    """A record of another shape becomes a message."""
    try:
        yield
    except KeyError as error:
        raise ParspError(f"{where}: expected {what}, but {error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise ParspError(f"{where}: expected {what} ({first_line(error)})") from None


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """Whatever its letter case and spacing."""
    return re.sub(r"[\s\u200b\ufeff_-]+", "_", column).strip("_").lower()


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    """As `plain_name`, with `toolCallId` in words too."""
    return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def json_value(path: Path) -> Any:
    for _, value in json_values(path):
        return value
    raise ParspError(f"{path}: the file is empty")


def is_table(source: Source) -> bool:
    """A hub copy, or one of its files."""
    return bool(source.dataset) or source.location.lower().endswith(".parquet")


def is_on(source: Source, option: str) -> bool:
    """A config's values are text."""
    value = str(source.options.get(option, False)).lower()
    require(value in ("true", "false"), f"{source.location}: the option {option} is true or false, not '{value}'")
    return value == "true"


def number_in(source: Source, option: str, default: int) -> int:
    with expecting(source.location, f"a whole number for the option {option}"):
        return int(source.options.get(option, default))


def table_records(source: Source) -> list[Record]:
    if source.dataset:
        return list(hub_records(source.dataset, source.options.get("subset"), source.location))
    return list(parquet_records(Path(source.location)))


def media_path(where: str, cell: Any, folder: Path) -> Path:
    """From a path, or from a table's cell with the file's bytes."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return as_file(cell)
    require(isinstance(cell, str | Path), f"{where}: expected a path or a file's bytes, not {type(cell).__name__}")
    if isinstance(cell, Path):
        return cell
    typed = cell.strip().replace("\\", "/")
    # A table and a folder from different systems may spell an accent differently.
    paths = [folder.absolute() / name for name in dict.fromkeys([typed, *(normalize(form, typed) for form in FORMS)])]
    return next(filter(Path.exists, paths), paths[0]) if len(paths) > 1 else paths[0]


def find_folder(source: Source, beside: Path, usual: Sequence[str]) -> Path:
    """Where the pictures are: as the option `images` says, or in the first usual place that exists."""
    given = source.options.get("images")
    places = [(beside / Path(name).expanduser()).resolve() for name in ([given] if given else usual)]
    found = next((place for place in places if place.is_dir()), None)
    if found is None:
        raise ParspError(f"{source.location}: no image folder at {places[0]}; name it with options.images")
    return found


def visible_files(folder: Path, pattern: str) -> list[Path]:
    require(folder.is_dir(), f"{folder}: no such folder")
    return sorted(path for path in folder.glob(pattern) if path.is_file() and is_visible(path.relative_to(folder)))
