"""A model with its run: what it has learned, what is remembered of that, and how it scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Prediction
from parsp_mm.data.task import READING, SPLITS, Task
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, fingerprint, sample
from parsp_mm.methods.method import Method, make_method
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.loading import bind, load_skeleton, load_weights
from parsp_mm.model.wording import wording_of
from parsp_mm.protection.capacity import capacity_warnings
from parsp_mm.protection.memory import Memory
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Base, Entry, Record, Setup, apart_file, without_secrets
from parsp_mm.store.restoring import apply_updates, load_base, require_consent
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.scoring import Scored, Scorer
from parsp_mm.training.workspace import Workspace

GENERAL_ANCHOR = "built-in general prompts"


class Course:
    """Its tasks are learned in sessions. A step that fails changes nothing."""

    def __init__(self, backbone: Backbone, method: Method, run: RunFolder) -> None:
        self.backbone = backbone
        self.method = method
        self.run = run
        self.record = run.record
        self.scorer = Scorer(backbone, run)
        self.workspace = Workspace()
        self.is_training = False
        self.record.setup.wording = wording_of(backbone)
        self.record.setup.method["lr"] = method.learning_rate(backbone)

    @classmethod
    def start(cls, model: Any, processor: Any, adapter: str | type[Adapter], method: Method, setup: Setup) -> "Course":
        ranks.require_whole_weights()
        backbone = bind(adapter, model.eval(), processor, system=setup.system, max_tokens=setup.max_tokens)
        method.check(backbone)
        check_before_training(backbone)
        name = model.name_or_path
        setup.model = str(Path(name).resolve()) if name and Path(name).is_dir() else name
        setup.dtype = backbone.dtype_name
        units = {block.key: block.units for block in backbone.blocks}
        base = Base(fingerprint=fingerprint(model), size=backbone.size, units=units)
        return cls(backbone, method, RunFolder(Record(setup=setup, base=base)))

    @classmethod
    def from_base(cls, adapter: str | type[Adapter], method: Method, setup: Setup, device: str) -> "Course":
        # Wrong settings should not wait for the weights.
        skeleton = load_skeleton(setup.model, adapter, setup.processor)
        method.check(skeleton)
        model = load_weights(setup.model, skeleton.auto_class, setup.dtype, device, setup.seed)
        setup.processor = without_secrets(setup.processor)
        return cls.start(model, skeleton.processor, adapter, method, setup)

    @classmethod
    def open(cls, folder: str | Path, model: str | Path | None, device: str, trust_code: bool) -> "Course":
        run = RunFolder.open(folder)
        require_consent(run.record.setup.method["name"], trust_code)
        method = make_method(run.record.setup.method)
        backbone = load_base(run, model, device, trust_code)
        check_before_training(backbone)
        apply_updates(run, backbone, len(run.record.tasks))
        return cls(backbone, method, run)

    @property
    def stage(self) -> int:
        return len(self.record.tasks)

    @property
    def fingerprint(self) -> str:
        return self.record.tasks[-1].fingerprint if self.record.tasks else self.record.base.fingerprint

    def protect(self, anchor: Task) -> None:
        require(bool(anchor.digests()), f"anchor '{anchor.name}' needs train rows, test rows or both")
        entry = Entry(**self.describe(anchor))
        scratch = self.workspace.scratch(self.stage, self.fingerprint)
        memory = None
        if anchor.rows("train") and self.method.protects_anchors:
            notice(f"Protecting {anchor.name}")
            memory = self.remember(anchor, scratch)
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

    def protect_something(self) -> None:
        if self.method.protects_anchors and self.record.memory is None and (rows := self.backbone.general_examples()):
            notice(f"No anchor has rows to protect, so {len(rows)} {GENERAL_ANCHOR} are protected instead.")
            self.protect(Task(GENERAL_ANCHOR, train=rows))

    def describe(self, task: Task) -> dict[str, Any]:
        """Checks every row too, before any work is done."""
        self.require_untouched()
        require(not self.record.has_entry(task.name), f"the run already has a task or anchor named '{task.name}'")
        metric = metrics.get(task.metric)
        if repeated := task.test_rows_in_train():
            notice(f"{task.name}: {repeated} of {len(task.rows('test'))} test rows also occur in its train rows")
        if task.metric == "accuracy" and not all(row.answer for row in task.rows("test")):
            notice(f"Warning: {task.name} has places for answers, which accuracy scores as 0; set metric: grounding")
        return {
            "test_rows_in_train": repeated,
            "settings": task.settings(),
            "sources": task.sources(),
            "reading": READING,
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

    def remember(self, task: Task, scratch: Scratch) -> Memory | None:
        if (memory := self.memory()) is None:
            return None
        rows, seed = self.encode(task, "train"), self.seed(task, "memory")
        self.backbone.prepare(sample(rows, memory.rows, seed))
        scratch = scratch.within(memory.settings, self.remembered(), rows, seed)
        tensors = scratch.cached_tensors("subspaces", lambda: memory.remember(self.backbone, rows, seed).tensors)
        return replace(memory, tensors=tensors)

    def remembered(self) -> list[Entry]:
        return [entry for entry in self.record.entries if entry.protected]

    def keep(self, task: Task, entry: Entry, memory: Memory | None) -> None:
        self.scorer.known[task.name] = task
        if memory is not None:
            entry.protected, entry.capacity = True, self.method.capacity(memory)
            names, shares = [one.name for one in self.remembered()], self.method.coverage(memory)
            entry.coverage = dict(zip(names[len(names) - len(shares) :], shares, strict=True))
            for warning in capacity_warnings(entry.coverage, entry.capacity) if shares else ():
                notice(f"  Warning: {warning}")
            if self.record.memory:
                self.run.discard(self.record.memory)
            self.record.memory = f"memory-{len(self.remembered()):03}.safetensors"
            self.run.add(self.record.memory, memory.tensors)

    def encode(self, task: Task, split: str) -> list[Encoded]:
        return self.workspace.encode(self.backbone, task, split)

    def seed(self, task: Task, use: str) -> int:
        return derive_seed(self.record.setup.seed, task.name, use)
