"""The run folder. New files are written first, and replacing `run.json` is the one step that commits them."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.files import checksum, read_tensors, replacing, write_json, write_tensors, write_text
from parsp_mm.store.moving import follow_move
from parsp_mm.store.record import Record, is_sealed
from parsp_mm.store.results import results

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST = "run.json"
LOCK = "parsp.lock"
WORK = "work"
REPLACED = re.compile(r"(memory-\d{3,}\.safetensors|reservoir-\d{3,}\.jsonl)(\.partial)?")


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
    require(
        holds_run(path) or not any(path.glob("tasks/*/update.safetensors")),
        f"{path} holds a run's updates but no {MANIFEST}; restore that from a copy, or choose another folder",
    )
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
        self.is_as_written = True
        self.is_past = False
        """Opened as it was after an earlier task, so it must not replace what came later."""
        self._pending: dict[str, Any] = {}
        self._discarded: set[str] = set()
        self._manifest = path and checksum(path / MANIFEST)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Reads data only: nothing that the folder names is run."""
        path = Path(path)
        require(holds_run(path), f"{path} is not a run folder: it has no {MANIFEST}")
        try:
            stored = json.loads((path / MANIFEST).read_text("utf-8"))
            is_as_written = is_sealed(stored)
            follow_move(record := Record.from_dict(stored), path.resolve())
            results(record)
        except OSError as error:
            raise ParspError(f"{path / MANIFEST} cannot be read: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ParspError(f"{path / MANIFEST} is damaged ({first_line(error)}); restore it from a copy") from error
        for name in record.files:
            require(
                (path / name).resolve().is_relative_to(path.resolve()),
                f"{path / MANIFEST} names a file outside the run: {name}",
            )
        run = cls(record, path.resolve())
        run.is_as_written = is_as_written
        return run

    @property
    def results(self) -> dict[str, Any]:
        return results(self.record)

    def predictions(self, stage: int, name: str) -> list[dict[str, Any]]:
        """Test rows with `prediction`, `score` and `weight` after `stage` tasks; none if they were not scored."""
        file = self.record.predictions[stage].get(name)
        return self.rows(file) if file and self.can_read(file) else []

    def add(self, name: str, content: "Mapping[str, Tensor] | list[dict[str, Any]]") -> None:
        self._pending[name] = content

    def discard(self, name: str) -> None:
        self._pending.pop(name, None)
        if self.record.files.pop(name, None):
            self._discarded.add(name)

    def has(self, name: str) -> bool:
        return name in self._pending or name in self.record.files

    def copy(self) -> "RunFolder":
        twin = copy(self)
        twin.record, twin._pending, twin._discarded = deepcopy(self.record), dict(self._pending), set(self._discarded)
        return twin

    def names_in(self, folder: str) -> list[str]:
        return [name for name in {*self._pending, *self.record.files} if name.startswith(folder)]

    def can_read(self, name: str) -> bool:
        return name in self._pending or (name in self.record.files and self.is_intact(name))

    def damaged(self) -> list[str]:
        """Without the predictions, which nothing is computed from."""
        return [name for name in self.record.files if not name.startswith("predictions/") and not self.is_intact(name)]

    def is_intact(self, name: str) -> bool:
        file = self._file(name)
        return file.is_file() and os.access(file, os.R_OK) and checksum(file) == self.record.files[name]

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
        self.record.homes = list(dict.fromkeys([*self.record.homes, str(path.resolve())]))
        with locked(path):
            self.record.files, self._manifest = ranks.on_first(lambda: self._store(path))
            self.path, self._pending, self.is_past = path.resolve(), {}, False
            self.refresh()
            self._discarded = set()

    def _store(self, path: Path) -> tuple[dict[str, str], str]:
        is_home = path.resolve() == self.path
        if holds_run(path):
            require(is_home and not self.is_past, f"{path} already holds a run; choose another folder")
            require(
                checksum(path / MANIFEST) == self._manifest,
                f"{path} has changed since it was opened; save to another folder",
            )
        record = deepcopy(self.record)
        if not is_home:
            record.files = {
                name: own
                for name, own in record.files.items()
                if not name.startswith("predictions/") or self.is_intact(name)
            }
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
        replaced = {old.name for old in self.path.iterdir() if REPLACED.fullmatch(old.name)}
        for name in (replaced | self._discarded) - self.record.files.keys():
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):
                (self.path / name).parent.rmdir()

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


def require_begun(run: RunFolder) -> None:
    if not run.record.tasks and run.record.unlearned:
        raise ParspError(f"{run.path} is unfinished: it stopped before its first task. Go on with `parsp run`.")


def runs_in_grid(path: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST}"))
