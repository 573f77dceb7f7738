"""What a reader is given, and what it returns."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

from parsp_mm.data.media.boxes import Box
from parsp_mm.errors import ParspError, require, unknown

REQUESTS = ("short-answer", "box", "affordance")
FILES = ("image", "audio", "heatmap")


def composed(text: str) -> str:
    """macOS stores an accent as a character of its own, which would make two labels of one."""
    return normalize("NFC", text)


@dataclass(frozen=True)
class Example:
    """A prompt, its answer and optional media. Media are paths, opened only when an adapter needs them."""

    prompt: str
    answer: str = ""
    instruction: str = field(default="", kw_only=True)
    """Stands before the prompt, and is never cut."""
    choices: Sequence[str] = field(default=(), kw_only=True)
    """Listed after the instruction. Decoding stays free."""
    image: str | Path | None = field(default=None, kw_only=True)
    audio: str | Path | None = field(default=None, kw_only=True)
    answers: Sequence[str] = field(default=(), kw_only=True)
    """What several people answered."""
    answer_type: str = field(default="", kw_only=True)
    box: Box | None = field(default=None, kw_only=True)
    """Stands for the answer, as `point` and `heatmap` do."""
    point: tuple[float, float] | None = field(default=None, kw_only=True)
    heatmap: str | Path | None = field(default=None, kw_only=True)
    request: str = field(default="", kw_only=True)
    """The kind of answer that the adapter asks for, in its model's words. A task's metric sets it."""
    group: str = field(default="", kw_only=True, compare=False)
    """Rows of one group, such as a speaker, stay together when a file is split."""
    origin: str = field(default="", kw_only=True, compare=False)
    """File and row, for messages."""

    def __post_init__(self) -> None:
        for name in ("prompt", "answer", "instruction"):
            value = getattr(self, name)
            require(isinstance(value, str), f"an Example's {name} must be text, not {value!r}")
            object.__setattr__(self, name, composed(value))
        for name in ("choices", "answers"):
            value = getattr(self, name)
            require(not isinstance(value, str), f"{name} must be a list, not {value!r}")
            object.__setattr__(self, name, tuple(composed(str(one)) for one in value))
        for name, count in (("box", 4), ("point", 2)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _numbers(name, value, count))
        if self.request and self.request not in REQUESTS:
            raise ParspError(unknown("request", self.request, REQUESTS))

    @property
    def has_place(self) -> bool:
        return bool(self.box or self.point or self.heatmap)

    def to_dict(self) -> dict[str, Any]:
        """The content, in the form of a user's own row."""
        row: dict[str, Any] = {"prompt": self.prompt, "answer": self.answer}
        optional = {
            "instruction": self.instruction,
            "choices": list(self.choices),
            **{name: os.fspath(getattr(self, name) or "") for name in FILES},
            "answers": list(self.answers),
            "answer_type": self.answer_type,
            "box": list(self.box or ()),
            "point": list(self.point or ()),
            "request": self.request,
        }
        return row | {name: value for name, value in optional.items() if value}


def _numbers(name: str, given: Any, count: int) -> tuple[float, ...]:
    try:
        values = () if isinstance(given, str) else tuple(float(value) for value in given)
    except (TypeError, ValueError):
        values = ()
    require(len(values) == count and all(map(math.isfinite, values)), f"a {name} is {count} numbers, not {given!r}")
    return values


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where one split's rows are."""

    location: str
    """A file or folder; with `dataset`, the name of a split."""
    part: str = ""
    """What followed a `#` in the location, for formats that hold several splits in one place."""
    dataset: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Field of `Example` -> the column that holds it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings that only one format knows."""

    def check(self, *, options: Collection[str] = (), parts: Collection[str] = ()) -> None:
        """Refuse what the format does not know."""
        for name in self.options:
            require(name in options, f"{self.location}: {unknown('option', name, options)}")
        require(not self.part or self.part in parts, f"{self.location}: {unknown('part', self.part, parts)}")
