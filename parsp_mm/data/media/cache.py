"""The disk cache: encoders' features, and media that came without a file. All of it can be made again."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import TYPE_CHECKING

from parsp_mm.console import notice
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.files import checksum
from parsp_mm.hashing import digest

if TYPE_CHECKING:
    from torch import Tensor

CHECKSUM_BYTES = 32
DEFAULT_LIMIT_GB = "20"
TRIMS_PER_FILL = 20
# Features are named by a digest, and media by a whole SHA-256.
OUR_NAME = re.compile("[0-9a-f]{32}|[0-9a-f]{64}")
_unchecked: dict[Path, float] = {}
_stand_ins: list[TemporaryDirectory[str]] = []


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "parsp-mm"
    return _writable(Path(os.environ.get("PARSP_CACHE") or default).expanduser().absolute())


@cache
def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        notice(f"Cannot write to {folder} ({error.strerror}), so the cache lasts only for this run. Set PARSP_CACHE.")
        _stand_ins.append(TemporaryDirectory())
        return Path(_stand_ins[-1].name)
    return folder


FileState = tuple[str, int, int]


def file_state(path: str | Path) -> FileState:
    """A key under which what was read from a file stays valid."""
    try:
        found = Path(path).stat()
    except FileNotFoundError:
        raise ParspError(f"{path} does not exist") from None
    except (OSError, ValueError) as error:
        raise ParspError(f"{path} cannot be read: {first_line(error)}") from error
    if not Path(path).is_file():
        raise ParspError(f"{path} is not a file")
    return os.fspath(path), found.st_size, found.st_mtime_ns


def content_key(path: str | Path) -> str:
    return _content_key(file_state(path))


@lru_cache(maxsize=2**17)
def _content_key(state: FileState) -> str:
    return checksum(Path(state[0]))


def as_file(content: bytes) -> Path:
    """A file with this content, for media that a data set embeds or that are derived."""
    key = hashlib.sha256(content).hexdigest()
    path = cache_folder() / "media" / key[:2] / key
    if not path.is_file() or content_key(path) != key:
        _write(path, content)
    return path


def has_features(key: str) -> bool:
    return _features_path(key).is_file()


def stored_features(key: str) -> dict[str, "Tensor"] | None:
    """An entry is a SHA-256 and then the tensors, so that a damaged one is never used."""
    from safetensors.torch import load

    path = _features_path(key)
    if path.is_file():
        stored = path.read_bytes()
        if hashlib.sha256(content := stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
            with suppress(OSError):
                os.utime(path)
            return load(content)
        notice(f"  {path} is damaged; computing it again")
    return None


def cached_features(key: str, compute: Callable[[], Mapping[str, "Tensor"]]) -> dict[str, "Tensor"]:
    from safetensors.torch import load, save

    if (found := stored_features(key)) is not None:
        return found
    content = save({name: tensor.detach().cpu().contiguous() for name, tensor in compute().items()})
    _write(_features_path(key), hashlib.sha256(content).digest() + content)
    _count(len(content))
    return load(content)


def limit_bytes() -> float:
    given = os.environ.get("PARSP_CACHE_GB") or DEFAULT_LIMIT_GB
    require(bool(re.fullmatch(r"\d+(\.\d+)?", given)), f"PARSP_CACHE_GB must be a number, not {given!r}")
    return float(given) * 1e9


def entries(kind: str) -> dict[Path, os.stat_result]:
    """Of `features` or `media`, the longest unused first. A file of any other name is not ours."""
    found = {}
    for path in (cache_folder() / kind).glob("??/*"):
        # Another run may remove it meanwhile.
        with suppress(OSError):
            if path.name.startswith(path.parent.name) and OUR_NAME.fullmatch(path.name):
                found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda entry: entry[1].st_mtime_ns))


def trim_features(limit: float) -> None:
    found = entries("features")
    surplus = sum(state.st_size for state in found.values()) - limit
    for path, state in found.items():
        if surplus > 0:
            path.unlink(missing_ok=True)
            surplus -= state.st_size


def _count(written: int) -> None:
    """Listing the cache takes long, so it is trimmed at a process's first entry and then now and again."""
    folder, limit = cache_folder(), limit_bytes()
    _unchecked[folder] = _unchecked.get(folder, limit) + written
    if _unchecked[folder] > limit / TRIMS_PER_FILL:
        trim_features(limit)
        _unchecked[folder] = 0


def _features_path(key: str) -> Path:
    import transformers

    # Another release may compute other values from the same weights and settings.
    name = digest(key, transformers.__version__)
    return cache_folder() / "features" / name[:2] / name


def _write(path: Path, content: bytes) -> None:
    # Runs share the cache without a lock, so each writes under a name of its own.
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ParspError(f"cannot write {path}: {error.strerror}. Free some space, or set PARSP_CACHE.") from error
