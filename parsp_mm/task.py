"""A task: named rows, where they come from, and how they are scored."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from parsp_mm.data import Example, Source
from parsp_mm.errors import ParspError, require, require_positive
from parsp_mm.hashing import digest, sample
from parsp_mm.registry import formats, metrics

Rows = str | Path | Sequence[Example] | None
SPLITS = ("train", "validation", "test")

# Not the run's seed: runs that differ in seed must score the same rows to be compared in pairs.
ROW_LIMIT_SEED = 0


@dataclass(frozen=True)
class Task:
    """Each split is a list of examples, a path, or with `dataset` a split's name. Anchors are tasks too."""

    name: str
    train: Rows = None
    test: Rows = None
    metric: str = "accuracy"
    validation: Rows = field(default=None, kw_only=True)
    """Rows for early stopping."""
    format: str | None = field(default=None, kw_only=True)
    dataset: str | None = field(default=None, kw_only=True)
    columns: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    instruction: str = field(default="", kw_only=True)
    """For rows that have none; likewise `choices`."""
    choices: Sequence[str] = field(default=(), kw_only=True)
    max_train_rows: int | None = field(default=None, kw_only=True)
    max_validation_rows: int | None = field(default=None, kw_only=True)
    max_test_rows: int | None = field(default=None, kw_only=True)
    max_text_tokens: int | None = field(default=None, kw_only=True)
    """Limits each row's prompt, not counting instruction, choices or answer."""
    cut: Literal["middle", "end"] = field(default="middle", kw_only=True)
    """What a prompt over its limit loses."""
    max_new_tokens: int | None = field(default=None, kw_only=True)
    """Default: a few more than the longest test answer has."""
    lr: float | None = field(default=None, kw_only=True)
    """Replaces the run's for this task; likewise `epochs`."""
    epochs: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require(isinstance(self.name, str) and bool(self.name.strip()), "a task needs a name")
        require(self.cut in ("middle", "end"), f"cut must be 'middle' or 'end', not {self.cut!r}")
        limits = [f"max_{split}_rows" for split in SPLITS]
        require_positive(self, *limits, "max_text_tokens", "max_new_tokens", "lr", "epochs")

    def rows(self, split: str) -> list[Example]:
        """One split's examples, read once; none if the task lacks that split."""
        if split not in self._read:
            self._read[split] = [] if getattr(self, split) is None else self._load(split)
        return self._read[split]

    def digests(self) -> dict[str, str]:
        """Read and check everything, and identify each split's content."""
        metrics.get(self.metric)
        found = {split: self.digest(split) for split in SPLITS if self.rows(split)}
        require(
            "validation" not in found or found["validation"] != found.get("test"),
            f"task '{self.name}': its validation rows are its test rows, and early stopping must never see those",
        )
        return found

    def digest(self, split: str) -> str:
        return digest([row.to_dict() for row in self.rows(split)])

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from the defaults. Rows given in memory are left out."""
        blank = Task("-")
        settings = {item.name: getattr(self, item.name) for item in fields(self)}
        settings["choices"] = tuple(self.choices)
        for split in SPLITS:
            rows = settings[split]
            is_location = isinstance(rows, str | os.PathLike)
            settings[split] = None if not is_location else rows if self.dataset else str(Path(rows).resolve())
        return {key: value for key, value in settings.items() if key == "name" or value != getattr(blank, key)}

    @cached_property
    def _read(self) -> dict[str, list[Example]]:
        return {}

    def _load(self, split: str) -> list[Example]:
        given = getattr(self, split)
        if isinstance(given, str | os.PathLike):
            source = Source(location=os.fspath(given), dataset=self.dataset, columns=self.columns, options=self.options)
            examples, where = formats.get(self.format or "auto")(source), source.location
        else:
            examples, where = list(given), f"task '{self.name}', {split}"
        require(bool(examples), f"{where}: no rows")
        completed = [self._complete(row, f"{where}, row {number}") for number, row in enumerate(examples, start=1)]
        return sample(completed, getattr(self, f"max_{split}_rows"), ROW_LIMIT_SEED)

    def _complete(self, example: object, origin: str) -> Example:
        if not isinstance(example, Example):
            raise ParspError(f"{origin}: expected an Example, found {type(example).__name__}")
        origin = example.origin or origin
        require(bool(example.answer.strip()), f"{origin}: the answer is empty")
        require(bool(example.prompt.strip() or example.image or example.audio), f"{origin}: the prompt is empty")
        instruction, choices = example.instruction or self.instruction, example.choices or self.choices
        return replace(example, instruction=instruction, choices=choices, origin=origin)
