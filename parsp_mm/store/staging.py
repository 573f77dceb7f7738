"""How a run's files change hands, so that neither a kill nor a reader ever meets half of a change.

A writer puts new files in `staged/`, and commits by replacing `run.json`. Only then do they move to their places, and
the files that the run has dropped go. A reader looks in `staged/` first, and keeps open what it will need later.
"""

import json
import os
import re
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from parsp_mm.files import checksum, write_json
from parsp_mm.hashing import digest

MANIFEST = "run.json"
STAGED = "staged"
OURS = re.compile(r"([0-9a-f]{32}|new)(\.partial)?|\.tmp[0-9A-Za-z]{6}")
DESCRIPTORS = Path("/dev/fd")


def _staged(folder: Path, name: str, version: str) -> Path:
    return folder / STAGED / digest(name, version)


def stage(folder: Path, name: str, write: Callable[[Path], None]) -> str:
    """Returns the file's checksum."""
    write(new := folder / STAGED / "new")
    new.replace(_staged(folder, name, version := checksum(new)))
    return version


def stage_removals(folder: Path, names: Iterable[str], seal: str) -> None:
    """They count only once the manifest with this seal is in place."""
    write_json(_staged(folder, MANIFEST, seal), sorted(names))


def is_unsettled(folder: Path) -> bool:
    return (folder / STAGED).is_dir() and not (folder / STAGED).is_symlink()


def settle(folder: Path) -> None:
    """Finish a commit, or clear away one that did not happen. The caller holds the lock."""
    if not is_unsettled(folder):
        return
    stored = json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else {"files": {}}
    for name, version in stored["files"].items():
        if (file := _staged(folder, name, version)).is_file() and is_inside(folder, name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(folder / name)
    if (removals := _staged(folder, MANIFEST, stored.get("seal", ""))).is_file():
        remove(folder, json.loads(removals.read_bytes()))
    remove(folder, [f"{STAGED}/{file.name}" for file in (folder / STAGED).iterdir() if OURS.fullmatch(file.name)])
    with suppress(OSError):
        (folder / STAGED).rmdir()


def remove(folder: Path, names: Iterable[str]) -> None:
    """And each folder that they leave empty."""
    for name in (name for name in names if is_inside(folder, name)):
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


def is_inside(folder: Path, name: str) -> bool:
    return (folder / name).resolve().is_relative_to(folder.resolve())


class OpenFile:
    """It can be read for as long as this object lives, whatever becomes of its name."""

    def __init__(self, file: Path) -> None:
        self._file, self._descriptor = file, None
        self._checksums: dict[tuple[int, int, int], str] = {}
        # Windows has no such paths, and would not let a writer replace an open file.
        if DESCRIPTORS.is_dir():
            self._descriptor = os.open(file, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def find(cls, folder: Path, name: str, version: str) -> Self | None:
        # In the order in which it moves, so that it cannot be missed.
        for file in (_staged(folder, name, version), folder / name):
            with suppress(OSError):
                if file.is_file():
                    return cls(file)
        return None

    @property
    def path(self) -> Path:
        if self._descriptor is None:
            return self._file
        # On macOS, all who open this path share one position.
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return DESCRIPTORS / str(self._descriptor)

    @property
    def checksum(self) -> str:
        """Computed again only if the file was written to."""
        state = self.path.stat()
        if (version := (state.st_ino, state.st_mtime_ns, state.st_size)) not in self._checksums:
            self._checksums[version] = checksum(self.path)
        return self._checksums[version]

    def __deepcopy__(self, _: object) -> Self:
        return self
