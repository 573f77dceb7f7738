"""A split's location: `path`, `path#part`, `path#0-80%` or `path#part:0-80%`."""

import os
import re
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from parsp_mm.data.examples import Example
from parsp_mm.errors import require
from parsp_mm.hashing import digest

SHARE = re.compile(r"(?:^|:)(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)%$")


@dataclass(frozen=True)
class Location:
    path: str
    part: str = ""
    """A split within the file or folder, for formats that have them."""
    share: tuple[float, float] | None = None

    @classmethod
    def parse(cls, text: str) -> "Location":
        path, mark, selector = text.rpartition("#")
        if not mark or "/" in selector or "." in SHARE.sub("", selector) or Path(text).exists():
            return cls(text)
        found = SHARE.search(selector)
        if found is None:
            return cls(path, selector)
        start, end = float(found[1]), float(found[2])
        require(start < end <= 100, f"{text}: a share runs upwards within 0-100%")
        return cls(path, selector[: found.start()], (start, end))

    @property
    def exists(self) -> bool:
        return bool(matches(self.path))

    def select(self, examples: list[Example]) -> list[Example]:
        """Whole groups, in a fixed shuffle, so that shares that do not overlap have no picture or speaker in common."""
        if self.share is None:
            return examples
        groups = [row.group or _input_of(row) for row in examples]
        order = sorted(set(groups), key=digest)
        start, end = (round(percent * len(order) / 100) for percent in self.share)
        chosen = set(order[start:end])
        return [row for row, group in zip(examples, groups, strict=True) if group in chosen]


def matches(pattern: str) -> list[Path]:
    """The file or folder of that name, or else all that it stands for as a glob."""
    # Folders above the first wildcard are taken as typed, since their names may hold brackets.
    parts = Path(pattern).parts
    first = next((at for at, part in enumerate(parts) if not os.path.lexists(Path(*parts[: at + 1]))), None)
    if first is None:
        return [Path(pattern)]
    root = Path(*parts[:first])
    return sorted(root / name for name in glob(str(Path(*parts[first:])), root_dir=root, recursive=True))  # noqa: PTH207


def _input_of(row: Example) -> str:
    return Path(row.files[0][1]).name if row.files else row.prompt or row.text or digest(row.messages[:-1])
