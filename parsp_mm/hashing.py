"""Digests and seeds that are the same on every machine."""

import hashlib
import json
import marshal
import random
import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_plain).encode()).hexdigest()[:32]


def _plain(value: object) -> object:
    """A dataclass counts by its fields, so that one read back from JSON has the digest of the one that was stored."""
    is_instance = is_dataclass(value) and not isinstance(value, type)
    return {item.name: getattr(value, item.name) for item in fields(value)} if is_instance else str(value)  # type: ignore[arg-type]


def derive_seed(*parts: object) -> int:
    """A seed of its own for each use. No random state is carried along, so none is lost when a run resumes."""
    return int(digest(*parts)[:15], 16)


def sample(items: Sequence[T], count: int | None, seed: int) -> list[T]:
    """At most `count` items in their original order. A larger sample holds every smaller one."""
    if count is None or count >= len(items):
        return list(items)
    generator = random.Random(seed)
    draws = [generator.random() for _ in items]
    return [items[index] for index in sorted(sorted(range(len(items)), key=draws.__getitem__)[:count])]


def code_digest(kind: type) -> str:
    """Of a class and its bases: the files that hold them, and their own code, which a notebook keeps in none."""
    found = hashlib.sha256()
    for one in kind.__mro__:
        found.update(one.__qualname__.encode())
        if (file := Path(getattr(sys.modules.get(one.__module__), "__file__", None) or "")).is_file():
            found.update(file.read_bytes())
        for member in vars(one).values():
            found.update(marshal.dumps(_unplaced(getattr(getattr(member, "fget", member), "__code__", None)), 2))
    return found.hexdigest()


def _unplaced(code: Any) -> Any:
    """Without its file's path, which changes with the environment that it is installed in."""
    if not isinstance(code, CodeType):
        return code
    return code.replace(co_filename="", co_consts=tuple(map(_unplaced, code.co_consts)))
