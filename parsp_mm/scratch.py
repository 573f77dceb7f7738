"""Work in progress, kept so that an interrupted run repeats little and a grid's runs repeat nothing."""

import json
import re
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.files import read_tensors, write_tensors
from parsp_mm.hashing import digest

if TYPE_CHECKING:
    from torch import Tensor

ENTRY = re.compile(r"[a-z]+-([0-9a-f]{32})?\.safetensors(\.partial)?|\.tmp[0-9A-Za-z]{6}")
SECONDS_BETWEEN_SAVES = 60.0
# A large optimiser state is saved less often, so that saving takes at most this share of the time.
LARGEST_SHARE_OF_TIME = 0.1


class Scratch:
    """Entries are named by a digest of all that they depend on, so a stale one is never found.

    Without a folder, nothing is kept.
    """

    def __init__(self, folder: Path | None = None, scope: str = "") -> None:
        self._folder = folder
        self._scope = scope
        self._due_at = time.monotonic() + SECONDS_BETWEEN_SAVES

    def within(self, *dependencies: object) -> "Scratch":
        return Scratch(self._folder, digest(self._scope, dependencies)) if self._folder else self

    def is_due(self) -> bool:
        return self._folder is not None and ranks.on_first(lambda: time.monotonic() >= self._due_at)

    def put(self, name: str, content: Any, tensors: Mapping[str, "Tensor"] | None = None) -> None:
        if self._folder is not None:
            started = time.monotonic()
            metadata = {"content": json.dumps(content), "checksum": _checksum(json.dumps(content), tensors or {})}
            ranks.on_first(lambda: write_tensors(self._path(name), tensors or {}, metadata))
            self._due_at = started + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - started) / LARGEST_SHARE_OF_TIME)

    def get(self, name: str) -> tuple[Any, dict[str, "Tensor"]] | None:
        return None if self._folder is None else ranks.on_first(lambda: self._read(name))

    def _read(self, name: str) -> tuple[Any, dict[str, "Tensor"]] | None:
        if not self._path(name).exists():
            return None
        try:
            tensors, metadata = read_tensors(self._path(name))
            if metadata["checksum"] != _checksum(metadata["content"], tensors):
                raise ValueError
            content = json.loads(metadata["content"])
        except (SafetensorError, KeyError, ValueError):
            notice(f"  {self._path(name)} is damaged; computing it again")
            return None
        notice(f"  reusing saved {name}")
        return content, tensors

    def cached_json(self, name: str, compute: Callable[[], Any]) -> Any:
        if found := self.get(name):
            return found[0]
        self.put(name, content := compute())
        return content

    def cached_tensors(self, name: str, compute: Callable[[], dict[str, "Tensor"]]) -> dict[str, "Tensor"]:
        if found := self.get(name):
            return found[1]
        self.put(name, None, tensors := compute())
        return tensors

    def clear(self) -> None:
        # Without waiting for the others: this also runs after an error that only one rank had.
        if self._folder is not None and ranks.index() == 0:
            with suppress(OSError):
                for file in [file for file in self._folder.iterdir() if ENTRY.fullmatch(file.name)]:
                    file.unlink()
                self._folder.rmdir()

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{name}-{self._scope}.safetensors"


def _checksum(content: str, tensors: Mapping[str, "Tensor"]) -> str:
    import torch

    plain = {name: tensor.detach().cpu().flatten().contiguous().view(torch.uint8) for name, tensor in tensors.items()}
    return digest(content, {name: zlib.crc32(tensor.numpy().data) for name, tensor in plain.items()})
