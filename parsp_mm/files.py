"""Writes that either happen whole or not at all."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from parsp_mm.errors import ParspError, first_line
from parsp_mm.hashing import digest

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the yielded path; it takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        # safetensors makes its files private, which would keep colleagues out of a shared folder.
        partial.chmod(usual_mode)
        _flush(partial, os.O_RDWR)
        partial.replace(path)
        if os.name == "posix":
            _flush(path.parent, os.O_RDONLY)
    except (OSError, SafetensorError) as error:
        raise ParspError(f"cannot write {path}: {first_line(error)}. Nothing stored before is affected.") from error
    finally:
        if partial.exists():
            partial.unlink()


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding, newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    from safetensors.torch import save_file

    # The format refuses tensors that share memory, as the bases of matrices with one input do.
    own, seen = {}, set()
    for name, tensor in tensors.items():
        plain = tensor.detach().cpu().contiguous()
        storage = plain.untyped_storage().data_ptr()
        own[name] = plain.clone() if storage in seen else plain
        seen.add(storage)
    with replacing(path) as partial:
        save_file(own, partial, metadata)


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, "Tensor"], dict[str, str]]:
    from safetensors import safe_open

    # Copied out of the file's mapping: sums can round differently on memory that is aligned differently.
    with safe_open(path, framework="pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name(name: str) -> str:
    """Safe on any file system, and different for different names."""
    plain = re.sub(r"[^a-z0-9_=.-]+", "-", name.lower()).strip(".-")[:80]
    return name if plain == name else f"{plain}-{digest(name)[:6]}".lstrip("-")
