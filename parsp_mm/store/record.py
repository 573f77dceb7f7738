"""`run.json`: all that a run knows apart from its tensors and predictions. A change here needs a new format."""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib import metadata
from typing import Any

from parsp_mm.data.task import Task
from parsp_mm.errors import require
from parsp_mm.files import file_name
from parsp_mm.hashing import digest
from parsp_mm.store.migrations import migrated
from parsp_mm.store.packed_region import PackedRegion

FORMAT = 5
CHOSEN = ("method", "training", "max_tokens")
"""The settings that may change from one step to the next."""
BASE_ANSWERS = "base-answers.safetensors"
STARTING_ADAPTER = "starting-adapter.safetensors"
CONFLICTS = "conflicts.jsonl"
SUMMED = "summed-"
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
    quantization: str | None = None
    system: str | None
    max_tokens: int | None
    processor: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    """The hub's commit."""
    chat_template: str | None = None
    """The text of the one in use."""
    template_options: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: date.today().isoformat())
    """What a template takes for today."""
    prompt_rule: int = 2
    """Which rule cuts a prompt from its template."""
    wording: dict[str, Any] = field(default_factory=dict)
    """How the adapter asked for short answers and places, and wrote them."""

    @property
    def chosen(self) -> dict[str, Any]:
        return {key: copy(getattr(self, key)) for key in CHOSEN}

    @property
    def prompting(self) -> dict[str, Any]:
        names = ("system", "max_tokens", "chat_template", "template_options", "date", "prompt_rule")
        return {name: getattr(self, name) for name in names}


@dataclass(kw_only=True)
class Base:
    """The model before any task."""

    fingerprint: str
    size: int
    """Entries of the layers' matrices."""
    units: dict[str, int]
    """By block."""
    tokenizer: str | None = None
    """Its fingerprint."""
    processor: dict[str, list[float]] = field(default_factory=dict)
    """What it makes of a fixed file of each kind."""
    adapter: str | None = None
    """The name or folder of the peft adapter that the run started from, unless that was in memory."""
    without_adapter: str | None = None
    """If the run started from a peft adapter, the fingerprint of that adapter's base."""


@dataclass(kw_only=True)
class Entry:
    """A step of the run: an anchor, or the part that a task has in common with one."""

    settings: dict[str, Any]
    method: dict[str, Any]
    training: dict[str, Any]
    max_tokens: int | None
    is_default: bool = False
    """Whether it is the anchor that the run added by itself."""
    digests: dict[str, str]
    is_loss: bool
    cut_rows: dict[str, int]
    protected: bool = False
    """Whether its inputs went into the memory."""
    capacity: dict[str, dict[str, float]] = field(default_factory=dict)
    coverage: dict[str, float] = field(default_factory=dict)
    """For it and each one remembered before it, the share of energy that was protected afterwards."""
    test_rows_in_train: int | None = None
    metric_version: int = 1
    prototypes: list[str] = field(default_factory=list)
    """Digests of those that it added to the memory."""
    stage: int = 0
    """How many tasks had been learned once it was part of the run."""

    @property
    def name(self) -> str:
        return str(self.settings["name"])

    @property
    def chosen(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in CHOSEN}

    def task(self) -> Task:
        """A key that did not exist when it was stored has its default."""
        return Task.recorded(self.settings)


@dataclass(kw_only=True)
class Learned(Entry):
    fingerprint: str
    """Of the weights after this task."""
    constrained: bool
    """Whether there was a memory to keep clear of."""
    region: Mapping[str, list[int]] | None
    delta_norm: float
    lr: float | None
    """None: trained in the user's own loop."""
    losses: list[float]
    validation_losses: list[float]
    environment: dict[str, str]
    train_rows: int | None = None
    drift: float | None = None
    media_drift: dict[str, float] = field(default_factory=dict)
    """The same, on requests about each kind of medium."""
    train_score: float | None = None
    train_metric: str | None = None
    train_share_scored: float | None = None
    doubted_rows: list[str] = field(default_factory=list)
    """Where the rows are that looked mislabelled."""
    skipped_rows: list[str] = field(default_factory=list)
    """Those of them that were not trained on."""
    covers: dict[str, list[int]] = field(default_factory=dict)
    """For a correction: by earlier step, the numbers of the test rows that it overrules."""
    supersedes: list[str] = field(default_factory=list)
    """The steps of which that is every row."""
    overruled_rows: int = 0
    """For a correction: its own rows and the covered ones that got an overruled answer before it."""
    still_overruled: int = 0
    """How many of them still did after it."""
    scores_before: dict[str, list[float | None]] = field(default_factory=dict)
    """By stage, the scores that it had to restate without those rows."""
    was_rounded: bool = False
    """Whether its merge kept no remainders, as some in formats 1 to 4 did not."""
    disturbance: dict[str, float] = field(default_factory=dict)
    """Of each task and anchor remembered before it, under a damped projection."""
    residual_bound: float | None = None
    """For a damped task of format 4, its bound. That and its `disturbance` are in lengths of the residual stream."""
    head: list[str] = field(default_factory=list)
    """For a classifier, the classes of the head that it used."""

    def __post_init__(self) -> None:
        self.region = self.region and PackedRegion.of(self.region)

    @property
    def shown_drift(self) -> str | None:
        media = "".join(f" ({kind}: {value:.3f})" for kind, value in self.media_drift.items())
        return None if self.drift is None else f"{self.drift:.3f}{media}"


@dataclass(kw_only=True)
class Merge:
    """The run's first steps were taken in other runs. The last of their tasks holds the update of all of them."""

    steps: int
    parts: dict[str, list[str]]
    """The files that hold those runs' records, each with the names of its steps."""
    scores_apart: dict[str, float | None]
    """Each step's last score in its own run."""

    def were_apart(self, first: str, second: str) -> bool:
        return not any(first in names and second in names for names in self.parts.values())


@dataclass(kw_only=True)
class Record:
    format: int = FORMAT
    setup: Setup
    base: Base
    first_settings: dict[str, Any] = field(default_factory=dict)
    """Those that the run had before any step."""
    has_begun: bool = False
    """Whether it ever learned a task, though that may have been undone."""
    config: dict[str, Any] | None = None
    """The resolved config, with digests in place of data paths; None for a run made in Python."""
    label: str | None = None
    """What comparisons call the run; runs that differ only in seed or order share it."""
    anchors: list[Entry] = field(default_factory=list)
    tasks: list[Learned] = field(default_factory=list)
    scores: list[dict[str, float | None]] = field(default_factory=lambda: [{}])
    """By stage (0 is before any task) and name. Absent: not scored. None: it could not be."""
    predictions: list[dict[str, str]] = field(default_factory=lambda: [{}])
    """The files behind `scores`."""
    memory: str | None = None
    merge: Merge | None = None
    homes: list[str] = field(default_factory=list)
    """Where the folder has been, so that files that moved with it are found again."""
    files: dict[str, str] = field(default_factory=dict)
    """Every other file of the run, with its SHA-256."""

    @property
    def entries(self) -> list[Entry]:
        return [*self.anchors, *self.tasks]

    @property
    def steps(self) -> list[Entry]:
        """In the order in which they were taken."""
        return sorted([*self.tasks, *self.anchors], key=lambda entry: entry.stage)

    @property
    def remembered(self) -> list[Entry]:
        return [entry for entry in self.steps if entry.protected]

    @property
    def merged(self) -> list[Entry]:
        """The steps that came by a merge."""
        return self.steps[: self.merge.steps] if self.merge else []

    @property
    def lasting_memories(self) -> set[int]:
        """Kept whatever `undo_depth` is: that of a merge, or those that a merge finds in other runs too."""
        if self.merge:
            return {sum(step.protected for step in self.merged)}
        first = [step for step in self.remembered if step.stage == 0]
        return {len(first), sum(step.is_default for step in first)} - {0}

    @property
    def superseded(self) -> set[str]:
        return {name for task in self.tasks for name in task.supersedes}

    def covered(self, name: str) -> set[int]:
        return {row for task in self.tasks for row in task.covers.get(name, ())}

    @property
    def unlearned(self) -> list[str]:
        """The config's tasks and anchors that the run has not reached."""
        planned = [*self.config["anchors"], *self.config["tasks"]] if self.config else []
        return [one["name"] for one in planned if not self.has_entry(one["name"])]

    def first_score(self, entry: Entry) -> float | None:
        """Just after it was learned or added. The last stage of a merge has the merged model's scores instead."""
        if self.merge and entry.name in self.merge.scores_apart and entry.stage == self.merged[-1].stage:
            return self.merge.scores_apart[entry.name]
        return self.scores[entry.stage].get(entry.name)

    def has_entry(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def heads(self, stage: int) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(task.head) for task in self.tasks[:stage] if task.head))

    def to_dict(self) -> dict[str, Any]:
        stored = json.loads(json.dumps(asdict(self)))
        for task, own in zip(self.tasks, stored["tasks"], strict=True):
            if task.region:
                own["region"] = PackedRegion.of(task.region).masks.copy()
        return dict(stored, seal=digest(stored))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        require(
            stored["format"] <= FORMAT,
            f"this run has format {stored['format']}, and this release reads up to {FORMAT}. Upgrade parsp-mm.",
        )
        stored = migrated({key: value for key, value in stored.items() if key != "seal"})
        parts: dict[str, Any] = {
            "format": FORMAT,
            "setup": Setup(**stored["setup"]),
            "base": Base(**stored["base"]),
            "anchors": [Entry(**entry) for entry in stored["anchors"]],
            "tasks": [Learned(**entry) for entry in stored["tasks"]],
            "merge": stored.get("merge") and Merge(**stored["merge"]),
        }
        return cls(**stored | parts)


def is_sealed(stored: dict[str, Any]) -> bool:
    """It shows an edit or damage, not forgery: anyone can compute the seal again."""
    content = {key: value for key, value in stored.items() if key != "seal"}
    return bool(stored["format"] < 4 or stored.get("seal") == digest(content))


def update_file(stage: int) -> str:
    return f"tasks/{stage:03}/update.safetensors"


def apart_file(stage: int) -> str:
    return f"tasks/{stage:03}/kept-apart.safetensors"


def replay_file(stage: int) -> str:
    return f"tasks/{stage:03}/replay.jsonl"


def predictions_file(stage: int, name: str) -> str:
    return f"predictions/{stage:03}/{file_name(name)}.jsonl"


def labels_file(stage: int) -> str:
    return f"tasks/{stage:03}/labels.jsonl"


def spill_over_file(stage: int) -> str:
    return f"tasks/{stage:03}/spill-over.jsonl"


def heads_file(stage: int) -> str:
    return f"tasks/{stage:03}/heads.safetensors"


def memory_file(remembered: int) -> str:
    return f"memory-{remembered:03}.safetensors"


def summed_file(stage: int) -> str:
    return f"{SUMMED}{stage:03}.safetensors"


def reservoir_file(stage: int) -> str:
    return f"reservoir-{stage:03}.jsonl"


def without_secrets(processor_options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in processor_options.items() if key not in ("token", "use_auth_token")}


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("parsp-mm", "torch", "transformers", "accelerate")}
