"""Digests and seeds that are the same on every machine."""

import hashlib
import json
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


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
