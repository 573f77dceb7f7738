"""The run folder: a record, and the files that it lists. `staging.py` says how they are committed."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.files import checksum, read_tensors, replacing, write_json, write_tensors, write_text
from parsp_mm.store.moving import follow_move
from parsp_mm.store.record import Learned, Record, is_sealed, labels_file, predictions_file, spill_over_file
from parsp_mm.store.report_files import PAGE, report_files
from parsp_mm.store.results import results, set_apart
from parsp_mm.store.staging import MANIFEST, OpenFile, is_inside, is_unsettled, settle, stage, stage_removals

if TYPE_CHECKING:
    from torch import Tensor

LOCK = "parsp.lock"
WORK = "work"
RESULTS = "results.json"
PREDICTIONS = "predictions/"
PARTS = "parts/"
# A process may have few files open. The newest are those that an undo takes away.
MOST_HELD = 64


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
    # A reader has it for a moment, when it tidies up after a kill.
    lock = FileLock(path.resolve() / LOCK, timeout=1, is_singleton=True)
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


@dataclass(frozen=True)
class _Borrowed:
    """A file that another run has on disk. It is copied at the next commit."""

    run: "RunFolder"
    name: str

    @property
    def version(self) -> str:
        return self.run.record.files[self.name]


class RunFolder:
    """A run's record and files: those on disk at `path`, and those that wait in memory for the next `commit`."""

    def __init__(self, record: Record, path: Path | None = None) -> None:
        self.record = record
        self.path = path
        self.is_as_written = True
        self.is_past = False
        """Opened as it was after an earlier task, so it must not replace what came later."""
        self.has_undone = False
        self._pending: dict[str, Any] = {}
        self._borrowed: dict[str, _Borrowed] = {}
        self._held: dict[str, OpenFile] = {}
        self._stored = set(record.files)
        self._manifest: str | None = None

    @classmethod
    def open(cls, path: str | Path, *, hold: bool = False) -> "RunFolder":
        """Reads data only: nothing that the folder names is run. With `hold`, a writer cannot take its tensors away."""
        _tidy(path := Path(path))
        while True:
            run = cls._read(path)
            if hold:
                run._hold()
            if not (hold and run.is_outdated()):
                return run

    @classmethod
    def _read(cls, path: Path) -> "RunFolder":
        require(holds_run(path), f"{path} is not a run folder: it has no {MANIFEST}")
        try:
            stored = json.loads(content := (path / MANIFEST).read_bytes())
            is_as_written = is_sealed(stored)
            follow_move(record := Record.from_dict(stored), path.resolve())
            results(record)
        except OSError as error:
            raise ParspError(f"{path / MANIFEST} cannot be read: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ParspError(f"{path / MANIFEST} is damaged ({first_line(error)}); restore it from a copy") from error
        for name in record.files:
            require(is_inside(path, name), f"{path / MANIFEST} names a file outside the run: {name}")
        run = cls(record, path.resolve())
        run.is_as_written, run._manifest = is_as_written, hashlib.sha256(content).hexdigest()
        return run

    @property
    def results(self) -> dict[str, Any]:
        return results(self.record)

    def predictions(self, stage: int, name: str) -> list[dict[str, Any]]:
        """Test rows with `prediction`, `score` and `weight` after `stage` tasks; none if they were not scored."""
        file = self.record.predictions[stage].get(name)
        rows = self._rows_if_any(file) if file else []
        return set_apart(rows, covered) if (covered := self.record.covered(name)) else rows

    def labels(self, task: Learned) -> list[dict[str, Any]]:
        """Its training rows' scores by label."""
        return self._rows_if_any(labels_file(task.stage))

    def spill_over(self, task: Learned) -> list[dict[str, Any]]:
        """Model-written requests that resemble its own, with their answers before it and after."""
        return self._rows_if_any(spill_over_file(task.stage))

    def add(self, name: str, content: "Mapping[str, Tensor] | list[dict[str, Any]]") -> None:
        self._borrowed.pop(name, None)
        self._pending[name] = content

    def borrow(self, name: str, other: "RunFolder", its_name: str) -> None:
        """The other run must not change before this one is committed."""
        if its_name in other._pending:
            return self.add(name, other._pending[its_name])
        self._pending.pop(name, None)
        self._borrowed[name] = other._borrowed.get(its_name) or _Borrowed(other, its_name)
        self.record.files[name] = self._borrowed[name].version

    def borrow_scores(self, stage: int, other: "RunFolder", its_stage: int, names: Iterable[str]) -> None:
        """Those that it has, with their predictions."""
        for name in (name for name in names if name in other.record.scores[its_stage]):
            self.record.scores[stage][name] = other.record.scores[its_stage][name]
            if other.has(file := other.record.predictions[its_stage].get(name, "")):
                self.record.predictions[stage][name] = predictions_file(stage, name)
                self.borrow(predictions_file(stage, name), other, file)

    def version(self, name: str) -> str:
        """The checksum that the file has, or will have."""
        if name not in self._pending:
            return self.record.files[name]
        with TemporaryDirectory() as folder:
            _write(self._pending[name], file := Path(folder, "file"))
            return checksum(file)

    def become(self, other: "RunFolder") -> None:
        """Take all its content, and stay the run of this folder."""
        self.record, self._pending, self._borrowed = replace(other.record, files={}, homes=self.record.homes), {}, {}
        for name in other.names_in(""):
            self.borrow(name, other, name)

    def discard(self, name: str) -> None:
        self._pending.pop(name, None)
        self._borrowed.pop(name, None)
        self.record.files.pop(name, None)

    def has(self, name: str) -> bool:
        return name in self._pending or name in self.record.files

    def copy(self) -> "RunFolder":
        twin = copy(self)
        twin.record, twin._pending, twin._held = deepcopy(self.record), dict(self._pending), dict(self._held)
        twin._borrowed = dict(self._borrowed)
        return twin

    def names_in(self, folder: str) -> list[str]:
        return [name for name in self.record.files | self._pending if name.startswith(folder)]

    def can_read(self, name: str) -> bool:
        return name in self._pending or (name in self.record.files and self.is_intact(name))

    def damaged(self, *, predictions: bool = False) -> list[str]:
        """By default without the predictions, which no weight is computed from."""
        names = [name for name in self.record.files if predictions or not name.startswith(PREDICTIONS)]
        lost = [name for name in names if not self.is_intact(name)]
        if lost and self.path and self.is_outdated():
            # What a writer has dropped since is no damage.
            now = self._read(self.path)
            return [
                one for one in lost if now.record.files.get(one) == self.record.files[one] and not now.is_intact(one)
            ]
        return lost

    def is_intact(self, name: str) -> bool:
        return self._intact(name) is not None

    def rows(self, name: str) -> list[dict[str, Any]]:
        if name in self._pending:
            return list(self._pending[name])
        file = self._verified(name)
        return [json.loads(line) for line in file.path.read_bytes().splitlines()]

    def tensor_names(self, name: str) -> list[str]:
        if name in self._pending:
            return list(self._pending[name])
        file = self._verified(name)
        with safe_open(file.path, framework="pt") as opened:
            return list(opened.keys())

    def tensors(self, name: str, prefix: str = "", *, verify: bool = True) -> "dict[str, Tensor]":
        """Only those whose names begin with the prefix are read."""
        if name in self._pending:
            return {key: tensor for key, tensor in self._pending[name].items() if key.startswith(prefix)}
        # Beside a writer, only the checksum shows that a file is still this record's.
        file = (None if verify or self.is_outdated() else self._opened(name)) or self._verified(name)
        try:
            return read_tensors(file.path, prefix)[0]
        except (OSError, SafetensorError) as error:
            raise ParspError(f"{self.path}: {name} cannot be read: {first_line(error)}") from error

    def commit(self, path: Path) -> None:
        self.record.homes = list(dict.fromkeys([*self.record.homes, str(path.resolve())]))
        with locked(path):
            self.record.files, self._manifest = ranks.on_first(lambda: self._store(path))
            self.path, self._pending, self._stored = path.resolve(), {}, set(self.record.files)
            self._borrowed = {}
            self.is_past = self.has_undone = False
            self._hold()
            self.refresh()

    def refresh(self) -> None:
        """What follows a commit, and can be done again if a kill cut it short."""
        ranks.on_first(self._refresh)

    def _store(self, path: Path) -> tuple[dict[str, str], str]:
        is_home = path.resolve() == self.path and holds_run(path)
        if holds_run(path):
            require(is_home and not self.is_past, f"{path} already holds a run; choose another folder")
            require(not self.is_outdated(), f"{path} has changed since it was opened; save to another folder")
        record = deepcopy(self.record)
        try:
            settle(path)
            for name in [name for name in record.files if name not in self._pending]:
                if is_home and (name not in self._borrowed or self._is_in_place(name, path)):
                    continue
                if name.startswith(PREDICTIONS) and not self.is_intact(name):
                    del record.files[name]
                else:
                    stage(path, name, partial(_copy, self._verified(name)))
            for name, content in self._pending.items():
                record.files[name] = stage(path, name, partial(_write, content))
            stored, dropped = record.to_dict(), self._stored - record.files.keys() if is_home else set()
            if self.has_undone and is_home:
                dropped |= {PAGE, f"{PAGE}.partial", *report_files(path)}
            stage_removals(path, dropped, stored["seal"])
            write_json(path / MANIFEST, stored)
        except Exception as error:
            with suppress(OSError):
                settle(path)
            if isinstance(error, OSError):
                raise ParspError(f"cannot write to {path}: {first_line(error)}") from error
            raise
        return record.files, checksum(path / MANIFEST)

    def _is_in_place(self, name: str, path: Path) -> bool:
        return (self._borrowed[name].run.path, self._borrowed[name].name) == (path.resolve(), name)

    def _refresh(self) -> None:
        assert self.path is not None
        write_json(self.path / RESULTS, self.results)
        try:
            settle(self.path)
        except OSError as error:
            raise ParspError(f"{self.path} is stored, but could not be tidied: {first_line(error)}") from error

    def is_outdated(self) -> bool:
        """Whether another writer has committed since."""
        return self.path is not None and holds_run(self.path) and checksum(self.path / MANIFEST) != self._manifest

    def _hold(self) -> None:
        self._held = {}
        names = [name for name in self.record.files if not name.startswith(PREDICTIONS)]
        names.sort(key=lambda name: not name.startswith(PARTS))
        self._held = {name: file for name in names[-MOST_HELD:] if (file := self._opened(name))}

    def _opened(self, name: str) -> OpenFile | None:
        require(name in self.record.files, f"{self.path}: {MANIFEST} does not list {name}")
        if borrowed := self._borrowed.get(name):
            return borrowed.run._opened(borrowed.name)
        assert self.path is not None
        return self._held.get(name) or OpenFile.find(self.path, name, self.record.files[name])

    def _intact(self, name: str) -> OpenFile | None:
        file = self._opened(name)
        return file if file and file.checksum == self.record.files[name] else None

    def _verified(self, name: str) -> OpenFile:
        if borrowed := self._borrowed.get(name):
            return borrowed.run._verified(borrowed.name)
        if file := self._intact(name):
            return file
        require(not self.is_outdated(), f"{self.path} has changed since it was opened; open it again")
        raise ParspError(f"{Path(self.path or '', name)} is missing or was changed; restore it from a copy")

    def _rows_if_any(self, name: str) -> list[dict[str, Any]]:
        try:
            return self.rows(name)
        except ParspError:
            return []


def _tidy(path: Path) -> None:
    """After a writer that was killed. If one is at work, or the folder is not ours to change, it is read as it is."""
    if is_unsettled(path) and holds_run(path):
        with suppress(OSError, ValueError, LookupError, ParspError), FileLock(path.resolve() / LOCK, timeout=0):
            write_json(path / RESULTS, RunFolder._read(path).results)
            settle(path)


def _copy(source: OpenFile, path: Path) -> None:
    with replacing(path) as unfinished:
        shutil.copyfile(source.path, unfinished)


def _write(content: Any, path: Path) -> None:
    if isinstance(content, list):
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content))
    else:
        write_tensors(path, content)


def require_begun(run: RunFolder) -> None:
    if not run.record.has_begun and run.record.unlearned:
        raise ParspError(f"{run.path} is unfinished: it stopped before its first task. Go on with `parsp run`.")


def runs_in_grid(path: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST}"))
