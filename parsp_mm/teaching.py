"""One step of a stream: attribute, train, merge, remember, evaluate. A step that fails changes nothing."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded
from parsp_mm.backbone.classifier_adapter import ClassifierAdapter
from parsp_mm.console import notice
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, fingerprint, sample
from parsp_mm.method import Lesson, Method
from parsp_mm.protection.capacity import capacity_warnings
from parsp_mm.protection.deltas import Delta, from_tensors, lost_to_rounding, merged, to_tensors
from parsp_mm.protection.head_update import WithHeads
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.updates import Update, attached
from parsp_mm.registry import metrics
from parsp_mm.runs.folder import RunFolder
from parsp_mm.runs.record import Entry, Learned, apart_file, heads_file, update_file, versions
from parsp_mm.runs.replay import keep_in_reservoir, keep_share, kept_tasks
from parsp_mm.runs.results import Scoring
from parsp_mm.runs.scoring import Scored, Scorer
from parsp_mm.runs.scratch import Scratch
from parsp_mm.runs.snapshots import History
from parsp_mm.runs.workspace import Workspace
from parsp_mm.task import SPLITS, Task
from parsp_mm.training import TaskTrainer, Training

GENERAL_ANCHOR = "built-in general prompts"
ROWS_FOR_STARTING_HEAD = 1024
NOTABLE_ROUNDING = 0.1


@dataclass(kw_only=True)
class Attempt:
    """A task in training."""

    update: Update
    parameters: list[nn.Parameter]
    scratch: Scratch
    lr: float | None = None
    history: History = field(default_factory=History)
    kept_apart: dict[str, Tensor] = field(default_factory=dict)
    heads: Tensor | None = None


class Teacher:
    """Does the work behind `Learner`, whose methods are the public ones."""

    def __init__(self, adapter: Adapter, method: Method, run: RunFolder) -> None:
        self.adapter = adapter
        self.method = method
        self.run = run
        self.record = run.record
        self.scorer = Scorer(adapter, run)
        self.workspace = Workspace()
        self._is_training = False

    @property
    def stage(self) -> int:
        return len(self.record.tasks)

    @property
    def fingerprint(self) -> str:
        return self.record.tasks[-1].fingerprint if self.record.tasks else self.record.base.fingerprint

    def protect(self, anchor: Task) -> None:
        require(bool(anchor.digests()), f"anchor '{anchor.name}' needs train rows, test rows or both")
        entry = Entry(**self._describe(anchor))
        scratch = self.workspace.scratch(self.stage, self.fingerprint)
        memory = None
        if anchor.rows("train") and self.method.protects_anchors:
            notice(f"Protecting {anchor.name}")
            memory = self._remember(anchor, scratch)
        if anchor.rows("test"):
            notice(f"Scoring the anchor {anchor.name}")
            with self.answering():
                self.scorer.enter(self.stage, anchor.name, self.scorer.score(anchor, self.workspace, scratch))
        self.record.anchors.append(entry)
        self._keep(anchor, entry, memory)

    def score_zero_shot(self, task: Task) -> None:
        notice(f"Scoring {task.name} before any training")
        scratch = self.workspace.scratch(0, self.fingerprint)
        self.scorer.enter(0, task.name, self.scorer.score(task, self.workspace, scratch))

    def score_aside(self, task: Task) -> Scored:
        with self.answering():
            return self.scorer.score(task, self.workspace, Scratch())

    @contextmanager
    def answering(self) -> Iterator[None]:
        # During a task, its update is on the model already.
        kept_apart = {} if self._is_training else self._kept_apart()
        with self.adapter.evaluating(), self.method.answering(self.adapter, kept_apart):
            yield

    def learn(self, task: Task, *, scoring: Scoring = "all") -> None:
        settings = Training(**self.record.setup.training)
        with self.attempt(task, scoring=scoring) as attempt:
            attempt.lr = task.lr or self.method.learning_rate(self.adapter)
            notice(f"  learning rate {attempt.lr:g}, {sum(p.numel() for p in attempt.parameters):,} trained weights")
            old = [row for kept in kept_tasks(self.run) for row in self._encode(kept, "train")]
            trainer = TaskTrainer(
                name=task.name,
                adapter=self.adapter,
                method=self.method,
                update=attempt.update,
                settings=replace(settings, epochs=task.epochs or settings.epochs),
                lr=attempt.lr,
                seed=self._seed(task, "training"),
                scratch=attempt.scratch,
                logs=self.workspace.logs,
                reservoir=old if self.method.reservoir else (),
            )
            rows = self._encode(task, "train") + ([] if self.method.reservoir else old)
            attempt.history = trainer.train(attempt.parameters, rows, self._encode(task, "validation"))

    @contextmanager
    def attempt(self, task: Task, *, scoring: Scoring = "all") -> Iterator[Attempt]:
        """The update is attached inside the block. If the block ends well, the task becomes part of the run."""
        require(bool(task.rows("train")), f"task '{task.name}' has no train rows")
        description = self._describe(task)
        self._protect_something()
        notice(f"Task {self.stage + 1}: {task.name}")
        scratch = self.workspace.work.within(self.fingerprint, self.record.setup, self._remembered(), description)
        rows = self._encode(task, "train")
        self.adapter.prepare(rows + self._encode(task, "validation"))
        lesson = Lesson(
            adapter=self.adapter,
            rows=rows,
            seed=self._seed(task, "region"),
            memory=self._memory(),
            scratch=scratch,
            earlier_deltas=lambda: (from_tensors(self.run.tensors(update_file(at + 1))) for at in range(self.stage)),
            kept_apart=self._kept_apart(),
        )
        with self._with_heads(task, self._starting_heads(task), keep=False):
            update = self.method.begin(lesson)
            if heads := self.adapter.task_heads:
                update = WithHeads(update, heads, 0 if self.method.keeps_rows else len(self.record.heads(self.stage)))
            self._is_training = True
            try:
                with attached(self.adapter, update, self._seed(task, "start")) as parameters:
                    yield (attempt := Attempt(update=update, parameters=parameters, scratch=scratch))
                    deltas, attempt.kept_apart = update.deltas(), update.kept_apart()
                    attempt.heads = update.trained_heads() if isinstance(update, WithHeads) else None
            finally:
                self._is_training = False
        self._conclude(task, description, attempt, deltas, scoring)

    def require_idle(self) -> None:
        require(not self._is_training, "a task is in training; leave the `constrained` block first")

    def require_untouched(self) -> None:
        self.require_idle()
        require(
            fingerprint(self.adapter.model) == self.fingerprint,
            "the model's weights were changed outside the learner (unfrozen, cast or edited), "
            "so the run could no longer rebuild them",
        )

    def _conclude(
        self, task: Task, description: dict[str, Any], attempt: Attempt, deltas: dict[str, Delta], scoring: Scoring
    ) -> None:
        self.require_untouched()
        norm = math.hypot(*(float(delta.dense().double().norm()) for delta in deltas.values()))
        is_finite = math.isfinite(norm) and all(tensor.isfinite().all() for tensor in attempt.kept_apart.values())
        require(is_finite, f"task '{task.name}': the update became NaN or infinite, and was discarded")
        if norm and (lost := lost_to_rounding(self.adapter.weights, deltas) / norm) > NOTABLE_ROUNDING:
            notice(
                f"  Warning: merging into {self.adapter.dtype_name} rounds away {lost:.0%} of this update's norm. "
                "Raise the learning rate, or set dtype: float32."
            )
        with merged(self.adapter.weights, deltas), self._with_heads(task, attempt.heads, keep=True):
            entry = Learned(
                **description,
                fingerprint=fingerprint(self.adapter.model),
                constrained=self.record.memory is not None,
                region=attempt.update.region,
                delta_norm=norm,
                lr=attempt.lr,
                losses=attempt.history.losses,
                validation_losses=attempt.history.validation_losses,
                environment=versions() | {"device": self.adapter.device.type, "processes": str(ranks.count())},
                train_rows=len(task.rows("train")),
                head=list(task.answer_classes if self.adapter.task_heads else ()),
            )
            scratch = self.workspace.work.within(entry.fingerprint, entry)
            memory = self._remember(task, scratch)
            self.scorer.known[task.name] = task
            earlier = self.record.tasks if scoring == "all" else []
            anchors = [] if scoring == "minimal" else self.record.anchors
            with self.method.answering(self.adapter, attempt.kept_apart):
                scored = self.scorer.score_again([*earlier, entry, *anchors], self.workspace, scratch)
        self.record.tasks.append(entry)
        self.record.scores.append({})
        self.record.predictions.append({})
        for name, rows in scored.items():
            self.scorer.enter(self.stage, name, rows)
        self.run.add(update_file(self.stage), to_tensors(deltas))
        if attempt.kept_apart:
            self.run.add(apart_file(self.stage), attempt.kept_apart)
        if attempt.heads is not None:
            self.run.add(heads_file(self.stage), {"values": attempt.heads})
        keep_share(self.run, task.rows("train"), self.method.replay, self._seed(task, "replay"))
        if self.method.reservoir:
            keep_in_reservoir(self.run, task.rows("train"), self.method.reservoir, self._seed(task, "replay"))
        self._keep(task, entry, memory)

    def _starting_heads(self, task: Task) -> Tensor | None:
        """A task with the very classes of an earlier one uses that head."""
        if not isinstance(adapter := self.adapter, ClassifierAdapter):
            return None
        if task.answer_classes in adapter.task_heads.classes:
            return adapter.task_heads.values()
        rows = sample(self._encode(task, "train"), ROWS_FOR_STARTING_HEAD, self._seed(task, "head"))
        return torch.cat([adapter.task_heads.values(), adapter.starting_head(rows)])

    def _with_heads(self, task: Task, values: Tensor | None, *, keep: bool) -> AbstractContextManager[None]:
        if values is None or (heads := self.adapter.task_heads) is None:
            return nullcontext()
        return heads.replaced(list(dict.fromkeys([*heads.classes, task.answer_classes])), values, keep=keep)

    def _protect_something(self) -> None:
        if self.method.protects_anchors and self.record.memory is None and (rows := self.adapter.general_examples()):
            notice(f"No anchor has rows to protect, so {len(rows)} {GENERAL_ANCHOR} are protected instead.")
            self.protect(Task(GENERAL_ANCHOR, train=rows))

    def _describe(self, task: Task) -> dict[str, Any]:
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
            "settings": task.to_dict(),
            "digests": task.digests(),
            "is_loss": metric.is_loss or metric.is_error,
            "cut_rows": {split: sum(row.was_cut for row in self._encode(task, split)) for split in SPLITS},
        }

    def _kept_apart(self) -> dict[str, Tensor]:
        return self.run.tensors(apart_file(self.stage)) if self.run.has(apart_file(self.stage)) else {}

    def _memory(self) -> Memory | None:
        empty = self.method.new_memory()
        if empty is None or self.record.memory is None:
            return empty
        return replace(empty, tensors=self.run.tensors(self.record.memory))

    def _remember(self, task: Task, scratch: Scratch) -> Memory | None:
        if (memory := self._memory()) is None:
            return None
        rows, seed = self._encode(task, "train"), self._seed(task, "memory")
        self.adapter.prepare(sample(rows, memory.rows, seed))
        scratch = scratch.within(memory.settings, self._remembered(), rows, seed)
        tensors = scratch.cached_tensors("subspaces", lambda: memory.remember(self.adapter, rows, seed).tensors)
        return replace(memory, tensors=tensors)

    def _remembered(self) -> list[Entry]:
        return [entry for entry in self.record.entries if entry.protected]

    def _keep(self, task: Task, entry: Entry, memory: Memory | None) -> None:
        self.scorer.known[task.name] = task
        if memory is not None:
            entry.protected, entry.capacity = True, self.method.capacity(memory)
            names, shares = [one.name for one in self._remembered()], self.method.coverage(memory)
            entry.coverage = dict(zip(names[len(names) - len(shares) :], shares, strict=True))
            for warning in capacity_warnings(entry.coverage, entry.capacity) if shares else ():
                notice(f"  Warning: {warning}")
            if self.record.memory:
                self.run.discard(self.record.memory)
            self.record.memory = f"memory-{len(self._remembered()):03}.safetensors"
            self.run.add(self.record.memory, memory.tensors)

    def _encode(self, task: Task, split: str) -> list[Encoded]:
        return self.workspace.encode(self.adapter, task, split)

    def _seed(self, task: Task, use: str) -> int:
        return derive_seed(self.record.setup.seed, task.name, use)
