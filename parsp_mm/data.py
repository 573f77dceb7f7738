"""What a reader is given, and what it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parsp_mm.errors import require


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
    origin: str = field(default="", kw_only=True, compare=False)
    """File and row, for messages."""

    def __post_init__(self) -> None:
        for name in ("prompt", "answer", "instruction"):
            value = getattr(self, name)
            require(isinstance(value, str), f"an Example's {name} must be text, not {value!r}")
        require(not isinstance(self.choices, str), f"choices must be a list, not {self.choices!r}")
        object.__setattr__(self, "choices", tuple(self.choices))

    def to_dict(self) -> dict[str, Any]:
        """The content, in the form of a user's own row."""
        row: dict[str, Any] = {"prompt": self.prompt, "answer": self.answer}
        optional = {
            "instruction": self.instruction,
            "choices": list(self.choices),
            "image": self.image and os.fspath(self.image),
            "audio": self.audio and os.fspath(self.audio),
        }
        return row | {name: value for name, value in optional.items() if value}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where one split's rows are."""

    location: str
    """A file or folder; with `dataset`, the name of a split."""
    dataset: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Field of `Example` -> the column that holds it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings that only one format knows."""
