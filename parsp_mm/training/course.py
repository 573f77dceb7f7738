"""A model with its run: what it has learned, what is remembered of that, and how it scores."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.data.media.cache import cached_features
from parsp_mm.data.metric import Prediction
from parsp_mm.data.task import SPLITS, Task
from parsp_mm.errors import from_settings, naming, require
from parsp_mm.hashing import derive_seed, digest, fingerprint, sample
from parsp_mm.methods.baselines.full import Full
from parsp_mm.methods.method import Method, make_method
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.loading import at_revision, bind, load_skeleton, load_weights, tokenizer_fingerprint
from parsp_mm.model.own_text import fitting, own_conversations, packaged_prompts
from parsp_mm.model.stopping import make_end_reachable
from parsp_mm.model.wording import wording_of
from parsp_mm.protection.capacity import capacity_warnings
from parsp_mm.protection.deltas import from_tensors, merge
from parsp_mm.protection.drift import base_answers, drift
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.moments import Moments
from parsp_mm.registry import metrics, split_file_reference
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import (
    BASE_ANSWERS,
    Base,
    Entry,
    Record,
    Setup,
    apart_file,
    memory_file,
    update_file,
    without_secrets,
)
from parsp_mm.store.restoring import apply_updates, load_base, put_heads, require_consent, stage_after
from parsp_mm.store.undoing import truncate
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.loop import Training
from parsp_mm.training.scoring import Scored, Scorer
from parsp_mm.training.workspace import Workspace

GENERAL_ANCHOR = "built-in general prompts"
# Raise it when what is cached of a base model would come out differently.
BASE_CACHE_VERSION = 1
OWN_ANCHOR = "the model's own conversations"


class Course:
    """Its tasks are learned in sessions. A step that fails changes nothing."""

    def __init__(self, backbone: Backbone, method: Method, run: RunFolder) -> None:
        self.backbone = backbone
        self.method = method.settled(backbone)
        self.run = run
        self.scorer = Scorer(backbone, run)
        self.workspace = Workspace()
        self.is_training = False
        self.load_base: Callable[[], Backbone] = lambda: load_base(run, None, str(backbone.device), True)
        self.record.setup.wording = wording_of(backbone)
        if not backbone.task_heads and isinstance(backbone.prompter.source, str):
            self.record.setup.chat_template = backbone.prompter.source
        self.record.setup.method |= self.method.to_dict()

    @classmethod
    def start(cls, model: Any, processor: Any, adapter: str | type[Adapter], method: Method, setup: Setup) -> "Course":
        ranks.require_whole_weights()
        backbone = bind(adapter, model.eval(), processor, **setup.prompting)
        method.check(backbone)
        check_before_training(backbone)
        make_end_reachable(backbone)
        name = model.name_or_path
        setup.model = str(Path(name).resolve()) if name and Path(name).is_dir() else name
        setup.dtype, setup.revision = backbone.dtype_name, getattr(model.config, "_commit_hash", None) or setup.revision
        units = {block.key: block.units for block in backbone.blocks}
        base = Base(
            fingerprint=fingerprint(model), size=backbone.size, units=units, tokenizer=tokenizer_fingerprint(backbone)
        )
        return cls(backbone, method, RunFolder(Record(setup=setup, base=base)))

    @classmethod
    def from_base(cls, adapter: str | type[Adapter], method: Method, setup: Setup, device: str) -> "Course":
        # Wrong settings should not wait for the weights.
        skeleton = load_skeleton(place := at_revision(setup.model, setup.revision), adapter, setup.processor)
        method.check(skeleton)
        model = load_weights(place, skeleton.auto_class, setup.dtype, device, setup.seed)
        setup.processor = without_secrets(setup.processor)
        model.name_or_path = setup.model
        return cls.start(model, skeleton.processor, adapter, method, setup)

    @classmethod
    def open(
        cls,
        folder: str | Path,
        model: str | Path | None,
        device: str,
        trust_code: bool,
        after: str | None = None,
        *,
        reading_only: bool = False,
    ) -> "Course":
        """With `after`, as it was after that task."""
        run = RunFolder.open(folder)
        if after is not None and (stage := stage_after(run, after)) < len(run.record.tasks):
            truncate(run, stage)
            run.is_past = True
        name = run.record.setup.method["name"]
        if (
            reading_only
            and not trust_code
            and split_file_reference(name)
            and not run.has(apart_file(len(run.record.tasks)))
        ):
            # The updates are plain tensors, so an export need not run the code that trained them.
            method: Method = Full()
        else:
            require_consent(name, trust_code)
            method = make_method(run.record.setup.method)
        backbone = load_base(run, model, device, trust_code)
        check_before_training(backbone)
        apply_updates(run, backbone, len(run.record.tasks))
        course = cls(backbone, method, run)
        course.load_base = lambda: load_base(run, None, device, trust_code)
        return course

    @property
    def record(self) -> Record:
        return self.run.record

    @property
    def stage(self) -> int:
        return len(self.record.tasks)

    @property
    def fingerprint(self) -> str:
        return self.record.tasks[-1].fingerprint if self.record.tasks else self.record.base.fingerprint

    def protect(self, anchor: Task, *, is_general: bool = False) -> None:
        require(bool(anchor.digests()), f"anchor '{anchor.name}' needs train rows, test rows or both")
        entry = Entry(**self.describe(anchor), stage=self.stage)
        self.mend_memory()
        if not is_general and self.method.writes_own_anchor:
            self.protect_something()
        scratch = self.workspace.scratch(self.stage, self.fingerprint)
        memory = None
        if anchor.rows("train") and self.method.protects_anchors:
            notice(f"Protecting {anchor.name}")
            memory = self.remember(anchor, scratch, is_general=is_general)
        if anchor.rows("test"):
            notice(f"Scoring the anchor {anchor.name}")
            with self.answering():
                self.scorer.enter(self.stage, anchor.name, self.scorer.score(anchor, self.workspace, scratch))
        self.record.anchors.append(entry)
        self.keep(anchor, entry, memory)

    def score_zero_shot(self, task: Task) -> None:
        notice(f"Scoring {task.name} before any training")
        scratch = self.workspace.scratch(0, self.fingerprint)
        self.scorer.enter(0, task.name, self.scorer.score(task, self.workspace, scratch))

    def score_aside(self, task: Task) -> Scored:
        with self.answering():
            return self.scorer.score(task, self.workspace, Scratch())

    def predict(self, example: Example, limit: int) -> Prediction:
        with self.answering():
            return self.backbone.read(example, answer(self.backbone, [self.backbone.encode(example)], limit)[0])

    @contextmanager
    def answering(self) -> Iterator[None]:
        # During a task, its update is on the model already.
        kept_apart = {} if self.is_training else self.kept_apart()
        with self.backbone.evaluating(), self.method.answering(self.backbone, kept_apart):
            yield

    def require_idle(self) -> None:
        require(not self.is_training, "a task is in training; leave the `constrained` block first")

    def require_untouched(self) -> None:
        self.require_idle()
        require(
            fingerprint(self.backbone.model) == self.fingerprint,
            "the model's weights were changed outside the learner (unfrozen, cast or edited), "
            "so the run could no longer rebuild them",
        )

    def change(self, method: Mapping[str, Any], training: Mapping[str, Any], max_tokens: int | None = None) -> None:
        """The settings of the tasks to come."""
        setup = self.record.setup
        changed = make_method({**setup.method, **method}).settled(self.backbone)
        for key in ("name", *self.method.fixed_keys):
            is_same = {"name": method.get("name", setup.method["name"]), **changed.to_dict()}[key] == setup.method[key]
            require(is_same, f"method.{key} cannot change within a run; `parsp run DIR --out NEW` teaches it anew")
        setup.training = asdict(from_settings(Training, {**setup.training, **training}, "training"))
        self.method, setup.method = changed, setup.method | changed.to_dict()
        if max_tokens:
            setup.max_tokens = max_tokens
            self.backbone.prompting = replace(self.backbone.prompting, max_tokens=max_tokens)
            vars(self.backbone).pop("prompter", None)

    def mend_memory(self) -> None:
        """If its file is lost or no longer kept, remember everything again, each time on the weights of that time."""
        if self.record.memory is None or self.run.can_read(self.record.memory):
            return
        lack = f"{self.record.memory} is missing or damaged, and only the old training rows can rebuild it"
        with naming(lack):
            tasks = {entry.name: self._old_task(entry) for entry in self.remembered()}
        notice(f"Rebuilding {self.record.memory} from the old training rows")
        record = deepcopy(self.record)
        record.memory = None
        again = Course(self.load_base(), self.method, RunFolder(record))
        again.backbone.shares_prefixes, merged = self.backbone.shares_prefixes, 0
        for entry in self.remembered():
            for merged in range(merged + 1, entry.stage + 1):  # noqa: B020
                merge(again.backbone.weights, from_tensors(self.run.tensors(update_file(merged))))
                put_heads(self.run, again.backbone, merged)
            again.method = make_method(getattr(entry, "method", record.setup.method))
            task = tasks[entry.name] or again.general_anchor()
            record.tasks = self.record.tasks[: entry.stage]
            memory = again.remember(task, Scratch(), is_general=tasks[entry.name] is None)
            assert memory is not None
            record.memory = self.record.memory
            again.run.add(record.memory, memory.tensors)
        self.run.add(self.record.memory, again.run.tensors(self.record.memory))

    def _old_task(self, entry: Entry) -> Task | None:
        if entry.name in (OWN_ANCHOR, GENERAL_ANCHOR):
            return None
        task = self.scorer.known.get(entry.name) or Task(**entry.settings)
        require(task.train is not None, f"those of '{entry.name}' were given in memory")
        require(task.digest("train") == entry.digests["train"], f"{task.train} has changed")
        return task

    def protect_something(self) -> None:
        if not self.method.protects_anchors or self.record.memory is not None or self.backbone.task_heads:
            return
        if (anchor := self.general_anchor()).train:
            self.protect(anchor, is_general=True)

    def general_anchor(self) -> Task:
        if self.method.writes_own_anchor:
            stored = self._of_base("conversations", self._write_conversations)["json"].numpy().tobytes()
            return Task(OWN_ANCHOR, [Example(*pair) for pair in json.loads(stored)])
        rows = [row for row, _ in fitting(self.backbone, packaged_prompts("general"))]
        notice(f"No anchor has rows to protect, so {len(rows)} {GENERAL_ANCHOR} are protected instead.")
        return Task(GENERAL_ANCHOR, rows)

    def note_base_answers(self) -> None:
        if self.stage == 0 and not self.backbone.task_heads and not self.run.has(BASE_ANSWERS):
            requests = packaged_prompts("drift")
            if found := self._of_base(requests, lambda: base_answers(self.backbone, requests)):
                self.run.add(BASE_ANSWERS, found)

    def drift(self) -> float | None:
        return drift(self.backbone, self.run.tensors(BASE_ANSWERS)) if self.run.has(BASE_ANSWERS) else None

    def _write_conversations(self) -> dict[str, Tensor]:
        notice("The model writes its own anchor. This is done once for a base model.")
        pairs = [(row.prompt, row.answer) for row in own_conversations(self.backbone)]
        return {"json": torch.tensor(list(json.dumps(pairs).encode()), dtype=torch.uint8)}

    def _general_moments(self, memory: Moments, task: Task) -> dict[str, Tensor]:
        rows = self.encode(task, "train")
        return self._of_base(
            [memory.settings, rows],
            lambda: memory.remember(self.backbone, rows, 0).tensors,
        )

    def _of_base(self, what: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """From the cache, which every run on these weights shares."""
        asked = [row for _, row in fitting(self.backbone, packaged_prompts("general")[:1])]
        key = digest(BASE_CACHE_VERSION, what, self.fingerprint, asked, self.backbone.prompter.limit)
        return ranks.on_first(lambda: cached_features(key, compute))

    def describe(self, task: Task) -> dict[str, Any]:
        """Checks every row too, before any work is done."""
        self.require_untouched()
        require(not self.record.has_entry(task.name), f"the run already has a task or anchor named '{task.name}'")
        metric = metrics.get(task.metric)
        if repeated := task.test_rows_in_train():
            notice(f"{task.name}: {repeated} of {len(task.rows('test'))} test rows also occur in its train rows")
        if task.metric == "accuracy" and not all(row.answer for row in task.questions):
            notice(f"Warning: {task.name} has places for answers, which accuracy scores as 0; set metric: grounding")
        return {
            "test_rows_in_train": repeated,
            "settings": task.settings(),
            "sources": task.sources(),
            "metric_version": metric.version,
            "digests": task.digests(),
            "is_loss": metric.is_loss or metric.is_error,
            "cut_rows": {split: sum(row.was_cut for row in self.encode(task, split)) for split in SPLITS},
        }

    def kept_apart(self) -> dict[str, Tensor]:
        return self.run.tensors(apart_file(self.stage)) if self.run.has(apart_file(self.stage)) else {}

    def memory(self) -> Memory | None:
        empty = self.method.new_memory()
        if empty is None or self.record.memory is None:
            return empty
        return replace(empty, tensors=self.run.tensors(self.record.memory))

    def remember(self, task: Task, scratch: Scratch, *, is_general: bool = False) -> Memory | None:
        if (memory := self.memory()) is None:
            return None
        if is_general and isinstance(memory, Moments):
            return replace(memory, tensors=self._general_moments(replace(memory, is_general=True), task))
        rows, seed = self.encode(task, "train"), self.seed(task, "memory")
        self.backbone.prepare(sample(rows, memory.rows, seed))
        scratch = scratch.within(memory.settings, self.remembered(), rows, seed)
        tensors = scratch.cached_tensors("subspaces", lambda: memory.remember(self.backbone, rows, seed).tensors)
        return replace(memory, tensors=tensors)

    def remembered(self) -> list[Entry]:
        return self.record.remembered

    def keep(self, task: Task, entry: Entry, memory: Memory | None) -> None:
        self.scorer.known[task.name] = task
        if memory is not None:
            entry.protected, entry.capacity = True, self.method.capacity(memory)
            names, shares = [one.name for one in self.remembered()], self.method.coverage(memory)
            entry.coverage = dict(zip(names[len(names) - len(shares) :], shares, strict=True))
            for warning in capacity_warnings(entry.coverage, entry.capacity) if shares else ():
                notice(f"  Warning: {warning}")
            for count in range(1, len(self.remembered()) - self.record.setup.training["undo_depth"]):
                self.run.discard(memory_file(count))
            self.record.memory = memory_file(len(self.remembered()))
            self.run.add(self.record.memory, memory.tensors)

    def encode(self, task: Task, split: str) -> list[Encoded]:
        return self.workspace.encode(self.backbone, task, split)

    def seed(self, task: Task, use: str) -> int:
        return derive_seed(self.record.setup.seed, task.name, use)
