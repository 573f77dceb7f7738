"""The run folder. New files are written first, and replacing `run.json` is the one step that commits them."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.files import checksum, read_tensors, replacing, write_json, write_tensors, write_text
from parsp_mm.store.record import Record
from parsp_mm.store.results import results

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST = "run.json"
LOCK = "parsp.lock"
WORK = "work"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(_lock(path)))
        yield


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Keep a second writer out, and refuse a folder that holds other things. A killed writer leaves no stale lock."""
    require(not path.is_file(), f"{path} is a file, not a folder")
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")} if path.is_dir() else set()
    require(not names or bool(names & {MANIFEST, LOCK}), f"{path} is not empty and holds no run; choose another folder")
    lock = FileLock(path.resolve() / LOCK, timeout=0, is_singleton=True)
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / LOCK).touch()
        lock.acquire()
    except Timeout:
        raise ParspError(f"another process is writing to {path}; wait for it or stop it") from None
    except OSError as error:
        raise ParspError(f"cannot write to {path}: {first_line(error)}") from error
    try:
        yield
    finally:
        lock.release()


def holds_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class RunFolder:
    """A run's record and files: those on disk at `path`, and those that wait in memory for the next `commit`."""

    def __init__(self, record: Record, path: Path | None = None) -> None:
        self.record = record
        self.path = path
        self._pending: dict[str, Any] = {}
        self._manifest = path and checksum(path / MANIFEST)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Reads data only: nothing that the folder names is run."""
        path = Path(path)
        require(holds_run(path), f"{path} is not a run folder: it has no {MANIFEST}")
        try:
            record = Record.from_dict(json.loads((path / MANIFEST).read_text("utf-8")))
        except (ValueError, KeyError, TypeError) as error:
            raise ParspError(f"{path / MANIFEST} is damaged ({first_line(error)}); restore it from a copy") from error
        for name in record.files:
            require(
                (path / name).resolve().is_relative_to(path.resolve()),
                f"{path / MANIFEST} names a file outside the run: {name}",
            )
        return cls(record, path.resolve())

    @property
    def results(self) -> dict[str, Any]:
        return results(self.record)

    def predictions(self, stage: int, name: str) -> list[dict[str, Any]]:
        """Test rows with `prediction`, `score` and `weight` after `stage` tasks; none if they were not scored."""
        file = self.record.predictions[stage].get(name)
        return self.rows(file) if file else []

    def add(self, name: str, content: "Mapping[str, Tensor] | list[dict[str, Any]]") -> None:
        self._pending[name] = content

    def discard(self, name: str) -> None:
        self._pending.pop(name, None)
        self.record.files.pop(name, None)

    def has(self, name: str) -> bool:
        return name in self._pending or name in self.record.files

    def is_intact(self, name: str) -> bool:
        file = self._file(name)
        return file.is_file() and checksum(file) == self.record.files[name]

    def rows(self, name: str) -> list[dict[str, Any]]:
        if name in self._pending:
            return list(self._pending[name])
        return [json.loads(line) for line in self._verified(name).read_bytes().splitlines()]

    def tensors(self, name: str, *, verify: bool = True) -> "dict[str, Tensor]":
        if name in self._pending:
            return dict(self._pending[name])
        try:
            return read_tensors(self._verified(name) if verify else self._file(name))[0]
        except (OSError, SafetensorError) as error:
            raise ParspError(f"{self._file(name)} cannot be read: {first_line(error)}") from error

    def commit(self, path: Path) -> None:
        with locked(path):
            self.record.files, self._manifest = ranks.on_first(lambda: self._store(path))
            self.path, self._pending = path.resolve(), {}
            self.refresh()

    def _store(self, path: Path) -> tuple[dict[str, str], str]:
        is_home = path.resolve() == self.path
        if holds_run(path):
            require(is_home, f"{path} already holds a run; choose another folder")
            require(
                checksum(path / MANIFEST) == self._manifest,
                f"{path} has changed since it was opened; save to another folder",
            )
        record = deepcopy(self.record)
        if not is_home:
            for name in record.files:
                with replacing(path / name) as partial:
                    shutil.copyfile(self._verified(name), partial)
        for name, content in self._pending.items():
            _write(path / name, content)
            record.files[name] = checksum(path / name)
        write_json(path / MANIFEST, record.to_dict())
        return record.files, checksum(path / MANIFEST)

    def refresh(self) -> None:
        """What follows a commit, and can be done again if a kill cut it short."""
        ranks.on_first(self._refresh)

    def _refresh(self) -> None:
        assert self.path is not None
        write_json(self.path / "results.json", self.results)
        for old in (*self.path.glob("memory-*.safetensors*"), *self.path.glob("reservoir-*.jsonl*")):
            if old.name not in self.record.files:
                old.unlink()

    def _file(self, name: str) -> Path:
        require(name in self.record.files, f"{self.path}: {MANIFEST} does not list {name}")
        assert self.path is not None
        return self.path / name

    def _verified(self, name: str) -> Path:
        require(self.is_intact(name), f"{self._file(name)} is missing or was changed; restore it from a copy")
        return self._file(name)


def _write(path: Path, content: Any) -> None:
    if isinstance(content, list):
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content))
    else:
        write_tensors(path, content)


def runs_in_grid(path: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST}"))
