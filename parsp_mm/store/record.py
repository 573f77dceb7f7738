"""`run.json`: all that a run knows apart from its tensors and predictions. A change here needs a new format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from parsp_mm.data.task import READING, Task
from parsp_mm.errors import require
from parsp_mm.store.migrations import migrated

FORMAT = 4
JOINED_MODEL = "joined-model"
"""The folder, in a run's or its grid's, of a base model that the config made."""


@dataclass(kw_only=True)
class Setup:
    """With every default written out. `method` and `training` are those of the next task."""

    model: str = ""
    adapter: str
    method: dict[str, Any]
    training: dict[str, Any]
    seed: int
    dtype: str = "auto"
    system: str | None
    max_tokens: int | None
    processor: dict[str, Any] = field(default_factory=dict)
    wording: dict[str, Any] = field(default_factory=dict)
    """How the adapter asked for short answers and places, and wrote them."""


@dataclass(kw_only=True)
class Base:
    """The model before any task."""

    fingerprint: str
    size: int
    """Entries of the layers' matrices."""
    units: dict[str, int]
    """By block."""


@dataclass(kw_only=True)
class Entry:
    """An anchor, or the part that a task has in common with one."""

    settings: dict[str, Any]
    digests: dict[str, str]
    is_loss: bool
    cut_rows: dict[str, int]
    protected: bool = False
    """Whether its inputs went into the memory."""
    capacity: dict[str, dict[str, float]] = field(default_factory=dict)
    coverage: dict[str, float] = field(default_factory=dict)
    """For it and each one remembered before it, the share of energy that was protected afterwards."""
    test_rows_in_train: int | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """By split, the digest of its files' bytes, where `digests` are of the rows that were read from them."""
    reading: int = 1
    """The version of the readers."""
    metric_version: int = 1

    def has_rows_of(self, task: Task, split: str) -> bool:
        """An unchanged file counts as unchanged, even if a later release reads it differently."""
        if task.digest(split) == self.digests.get(split):
            return True
        return self.reading != READING and split in self.sources and self.sources[split] == task.sources().get(split)

    @property
    def name(self) -> str:
        return str(self.settings["name"])


@dataclass(kw_only=True)
class Learned(Entry):
    fingerprint: str
    """Of the weights after this task."""
    method: dict[str, Any]
    training: dict[str, Any] | None
    constrained: bool
    """Whether there was a memory to keep clear of."""
    region: dict[str, list[int]] | None
    delta_norm: float
    lr: float | None
    """None: trained in the user's own loop."""
    losses: list[float]
    validation_losses: list[float]
    environment: dict[str, str]
    train_rows: int | None = None
    head: list[str] = field(default_factory=list)
    """For a classifier, the classes of the head that it used."""


@dataclass(kw_only=True)
class Record:
    format: int = FORMAT
    setup: Setup
    base: Base
    config: dict[str, Any] | None = None
    """The resolved config, with digests in place of data paths; None for a run made in Python."""
    label: str | None = None
    """What comparisons call the run; runs that differ only in seed or order share it."""
    anchors: list[Entry] = field(default_factory=list)
    tasks: list[Learned] = field(default_factory=list)
    scores: list[dict[str, float | None]] = field(default_factory=lambda: [{}])
    """By stage (0 is before any task) and name. Absent: not scored. None: its test rows are gone."""
    predictions: list[dict[str, str]] = field(default_factory=lambda: [{}])
    """The files behind `scores`."""
    memory: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """Every other file of the run, with its SHA-256."""

    @property
    def entries(self) -> list[Entry]:
        return [*self.anchors, *self.tasks]

    def has_entry(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def heads(self, stage: int) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(task.head) for task in self.tasks[:stage] if task.head))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        require(
            stored["format"] <= FORMAT,
            f"this run has format {stored['format']}, and this release reads up to {FORMAT}. Upgrade parsp-mm.",
        )
        stored = migrated(stored)
        parts: dict[str, Any] = {
            "format": FORMAT,
            "setup": Setup(**stored["setup"]),
            "base": Base(**stored["base"]),
            "anchors": [Entry(**entry) for entry in stored["anchors"]],
            "tasks": [Learned(**entry) for entry in stored["tasks"]],
        }
        return cls(**stored | parts)


def update_file(stage: int) -> str:
    return f"tasks/{stage:03}/update.safetensors"


def apart_file(stage: int) -> str:
    return f"tasks/{stage:03}/kept-apart.safetensors"


def replay_file(stage: int) -> str:
    return f"tasks/{stage:03}/replay.jsonl"


def heads_file(stage: int) -> str:
    return f"tasks/{stage:03}/heads.safetensors"


def reservoir_file(stage: int) -> str:
    return f"reservoir-{stage:03}.jsonl"


def without_secrets(processor_options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in processor_options.items() if key not in ("token", "use_auth_token")}


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("parsp-mm", "torch", "transformers", "accelerate")}
