"""The session: begin a task, let anyone train it, then finish or discard it."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require
from parsp_mm.hashing import digest, sample
from parsp_mm.methods.method import Lesson
from parsp_mm.model.batches import Encoded
from parsp_mm.model.classifier_backbone import ClassifierBackbone
from parsp_mm.model.sentences import sentences_of
from parsp_mm.protection.deltas import Delta, from_tensors, merged, scaled, to_tensors
from parsp_mm.protection.head_update import WithHeads
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.objectives import Objective, objective_for
from parsp_mm.protection.updates import Update, attached
from parsp_mm.scratch import Scratch
from parsp_mm.store.record import Learned, apart_file, heads_file, labels_file, spill_over_file, update_file, versions
from parsp_mm.store.replay import keep_in_reservoir, keep_share, kept_tasks
from parsp_mm.store.results import Scoring
from parsp_mm.training.checkpoints import Checkpoints
from parsp_mm.training.corrections import Asked, rows_of_correction, still_overruled
from parsp_mm.training.course import Course
from parsp_mm.training.drift_control import note_drift, share_within_budget, warn_of_drift
from parsp_mm.training.handing_over import hand_over
from parsp_mm.training.learned import OwnScore, score_own_rows, shortfall
from parsp_mm.training.loop import TaskTrainer, Training
from parsp_mm.training.mislabelled import mislabelled
from parsp_mm.training.scoring import Scored
from parsp_mm.training.snapshots import History
from parsp_mm.training.spill_over import LookAlikes

ROWS_FOR_STARTING_HEAD = 1024


def require_answers_alone(task: Task) -> None:
    if row := next((row for row in task.rows("train") if row.rejected), None):
        raise ParspError(
            f"{row.origin}: preferences need a trainer of your own, such as TRL's DPOTrainer (docs/trainers.md). "
            "To train on the chosen answers alone, set ignore_columns: [rejected]."
        )


class Session:
    """Once it is made, the task's update is on the model, and `parameters` alone are trainable.

    As a context manager, it finishes if the block ends well and is discarded if not.
    """

    def __init__(self, course: Course, task: Task, scoring: Scoring = "all") -> None:
        require(bool(task.rows("train")), f"task '{task.name}' has no train rows")
        self.course, self.task, self.backbone, self._scoring = course, task, course.backbone, scoring
        self.lr: float | None = None
        self.history = History()
        self._doubted: list[str] = []
        self._description = course.describe(task)
        course.mend_memory()
        course.protect_something()
        course.note_base_answers()
        notice(f"Task {course.stage + 1}: {task.name}")
        self.scratch = course.workspace.work.within(
            course.fingerprint, course.record.setup, course.record.remembered, self._description
        )
        # Rows may hold the model's own reasoning, so all are made before the update is on it.
        self._kept_rows = [row for kept in kept_tasks(course.run) for row in course.encode(kept, "train")]
        self.backbone.prepare(course.encode(task, "train") + course.encode(task, "validation"))
        self._correction = self._asked() if task.corrects and not self.backbone.task_heads else []
        rows, has_documents = course.encode(task, "train"), any(row.is_document for row in task.rows("train"))
        documents = rows if has_documents and course.record.setup.training["sentences"] else []
        self._sentences = {row: sentences_of(self.backbone.prompter, row) for row in documents}
        self._objective = self._chosen_objective(rows)
        self._look_alikes = None if self.backbone.task_heads else self._written_look_alikes(rows)
        with ExitStack() as undo:
            undo.enter_context(self.backbone.exactly())
            undo.enter_context(self._with_heads(self._starting_heads(), keep=False))
            memory = course.memory()
            self._kept_prompts = memory.before_step(self.backbone, rows, task) if memory else None
            self.update = self._begin_update(memory)
            checkpoints = Checkpoints(
                self.backbone, digest(course.fingerprint, task.digest("train"), self.update.region)
            )
            self.parameters = undo.enter_context(attached(self.backbone, self.update, course.seed(task, "start")))
            checkpoints.attach(
                undo,
                self.update,
                self.parameters,
                mergeable=not (course.method.unmergeable or self.backbone.is_quantised),
            )
            course.is_training = True
            undo.callback(setattr, course, "is_training", False)
            self._undo = undo.pop_all()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.discard() if error else self.finish()

    def train(self) -> None:
        """In our own loop."""
        course, task, method = self.course, self.task, self.course.method
        require_answers_alone(task)
        settings = Training(**course.record.setup.training)
        self.lr = task.lr or method.learning_rate(self.backbone) * self._objective.pace
        notice(f"  learning rate {self.lr:g}, {sum(one.numel() for one in self.parameters):,} trained weights")
        old = self._kept_rows
        trainer = TaskTrainer(
            name=task.name,
            backbone=self.backbone,
            method=method,
            update=self.update,
            settings=replace(settings, epochs=task.epochs or settings.epochs),
            lr=self.lr,
            seed=course.seed(task, "training"),
            scratch=self.scratch,
            logs=course.workspace.logs,
            reservoir=self._objective.as_trained(old) if method.reservoir else (),
            sentences=self._sentences,
            objective=self._objective,
        )
        rows = self._rows_to_train(skips=settings.skip_mislabelled)
        rows = rows + ([] if method.reservoir else old)
        validation = self._objective.as_trained(course.encode(task, "validation"))
        self.history = trainer.train(self.parameters, self._objective.as_trained(rows), validation)
        self._objective.finish(self.update, rows, course.seed(task, "trimming"))

    def hand_over(self) -> None:
        """To a trainer of the user's."""
        rows, seed = len(self.course.encode(self.task, "train")), self.course.seed(self.task, "rehearsal")
        hand_over(self._undo, self.update, self.parameters, self._objective, rows, seed)

    def discard(self) -> None:
        self._undo.close()

    def finish(self) -> None:
        """Merge, remember and score. If any of that fails, the session is discarded."""
        course, task, weights = self.course, self.task, self.backbone.weights
        with self._undo:
            self.update.keep_within_bound()
            deltas, kept_apart = self.update.deltas(), self.update.kept_apart()
            heads = self.update.trained_heads() if isinstance(self.update, WithHeads) else None
        course.require_untouched()
        norm = self._checked_norm(deltas, kept_apart)
        share = share_within_budget(course, task.name, deltas)
        deltas, norm = scaled(deltas, share), norm * share
        with merged(weights, deltas), self._with_heads(heads, keep=True):
            entry = self._entry(norm)
            scratch = course.workspace.work.within(entry.fingerprint, entry)
            with self.backbone.keeping(self._kept_prompts):
                memory = course.remember(task, scratch, taught=True)
            if memory:
                names = [one.name for one in course.record.remembered]
                entry.disturbance = dict(zip(names, memory.disturbance(deltas), strict=False))
            course.scorer.known[task.name] = task
            earlier = course.record.tasks if self._scoring == "all" else []
            anchors = [] if self._scoring == "minimal" else course.record.anchors
            if task.corrects and not self.backbone.task_heads:
                course.scorer.find_covered(entry, self._correction, course.workspace)
            with course.method.answering(self.backbone, kept_apart):
                own = self._score_own_rows(entry, scratch)
                scored = course.scorer.score_again([*earlier, entry, *anchors], course.workspace, scratch, entry.covers)
                self._check_correction(entry, scored)
                spill_over = self._spill_over()
                note_drift(course, entry)
                warn_of_drift(course, entry)
        course.record.tasks.append(entry)
        course.record.has_begun = True
        course.record.scores.append({})
        course.record.predictions.append({})
        for name, rows in scored.items():
            course.scorer.enter(course.stage, name, rows)
        course.scorer.restate(entry)
        course.run.add(update_file(course.stage), to_tensors(deltas))
        if own.labels:
            course.run.add(labels_file(course.stage), own.labels)
        if spill_over:
            course.run.add(spill_over_file(course.stage), spill_over)
        if kept_apart:
            course.run.add(apart_file(course.stage), kept_apart)
        if heads is not None:
            course.run.add(heads_file(course.stage), {"values": heads})
        keep_share(course.run, task.rows("train"), course.method.replay, course.seed(task, "replay"))
        if course.method.reservoir:
            keep_in_reservoir(course.run, task.rows("train"), course.method.reservoir, course.seed(task, "replay"))
        course.keep(task, entry, memory)

    def _chosen_objective(self, rows: list[Encoded]) -> Objective:
        course, name = self.course, self.task.objective
        found = objective_for(self.backbone, rows, name, course.record.setup.training["looking_weight"])
        if not course.method.takes(found, course.memory() if found.memorises else None):
            require(name == "auto", f"objective: {name} needs the default method, in a run that this version began")
            return Objective(self.backbone)
        return found if name != "auto" or ranks.once(lambda: found.is_needed(rows)) else Objective(self.backbone)

    def _asked(self) -> list[Asked]:
        with self.course.answering():
            return rows_of_correction(self.backbone, self.task)

    def _written_look_alikes(self, rows: list[Encoded]) -> LookAlikes:
        seed = self.course.seed(self.task, "spill-over")
        with self.course.answering():
            return ranks.once(lambda: LookAlikes.written_for(self._objective, rows, seed))

    def _spill_over(self) -> list[dict[str, Any]]:
        rows, written = self.course.encode(self.task, "train"), self._look_alikes
        return ranks.once(lambda: written.asked_again(self.backbone, rows)) if written else []

    def _check_correction(self, entry: Learned, scored: Mapping[str, Scored | None]) -> None:
        if not self.task.corrects or self.backbone.task_heads:
            return
        still = still_overruled(self._correction, rows_of_correction(self.backbone, self.task))
        for name, covered in entry.covers.items():
            before, now = self.course.run.predictions(-1, name), scored.get(name)
            still += [now[at]["score"] == 100 for at in covered if now and before and before[at]["score"] == 100]
        entry.overruled_rows, entry.still_overruled = len(still), sum(still)

    def _score_own_rows(self, entry: Learned, scratch: Scratch) -> OwnScore:
        own = score_own_rows(self.backbone, self.task, self.course.encode(self.task, "train"), scratch)
        entry.train_score, entry.train_metric = own.score, own.metric
        entry.train_share_scored = min(1.0, len(own.scored) / own.rows)
        notice(f"  its training rows: {own.score:.4g} ({own.metric})")
        if finding := shortfall(self.course.run, self.task, own):
            notice(f"  Warning: {finding}")
        return own

    def _rows_to_train(self, *, skips: bool) -> list[Encoded]:
        """A correction is meant to go against the grain, so none of its rows is doubted."""
        rows, examples = self.course.encode(self.task, "train"), self.task.rows("train")
        if self.task.corrects or len(rows) != len(examples):
            return rows
        with self.backbone.keeping(self._kept_prompts):
            wrong = mislabelled(self.backbone, rows)
        # A run folder names no folder of the machine that made it.
        self._doubted = [PurePath(examples[at].origin).name for at, row in enumerate(rows) if row in wrong]
        if self._doubted:
            fate = "are skipped" if skips else "are trained all the same; training.skip_mislabelled: true skips them"
            notice(
                f"  {len(self._doubted)} of {len(rows)} rows look mislabelled, such as {self._doubted[0]}. "
                f"The report lists them. They {fate}."
            )
        return [row for row in rows if not (skips and row in wrong)]

    def _begin_update(self, memory: Memory | None) -> Update:
        course = self.course
        lesson = Lesson(
            adapter=self.backbone,
            rows=course.encode(self.task, "train"),
            seed=course.seed(self.task, "region"),
            memory=memory,
            scratch=self.scratch,
            earlier_deltas=lambda: (
                from_tensors(course.run.tensors(update_file(at + 1))) for at in range(course.stage)
            ),
            kept_apart=course.kept_apart(),
            corrects=self.task.corrects,
            sentences=list(chain(*self._sentences.values())),
            chosen_objective=self._objective,
            kept_prompts=self._kept_prompts,
            has_starting_adapter=bool(course.record.base.without_adapter),
        )
        update = course.method.begin(lesson)
        if heads := self.backbone.task_heads:
            return WithHeads(update, heads, 0 if course.method.keeps_rows else len(course.record.heads(course.stage)))
        return update

    def _checked_norm(self, deltas: dict[str, Delta], kept_apart: dict[str, Tensor]) -> float:
        norm = math.hypot(*(delta.norm() for delta in deltas.values()))
        is_finite = math.isfinite(norm) and all(tensor.isfinite().all() for tensor in kept_apart.values())
        require(is_finite, f"task '{self.task.name}': the update became NaN or infinite, and was discarded")
        return norm

    def _entry(self, norm: float) -> Learned:
        setup = self.course.record.setup
        return Learned(
            **self._description,
            fingerprint=self.backbone.fingerprint(),
            doubted_rows=self._doubted,
            skipped_rows=self._doubted if setup.training["skip_mislabelled"] else [],
            stage=self.course.stage + 1,
            constrained=self.course.record.memory is not None,
            region=self.update.region,
            delta_norm=norm,
            lr=self.lr,
            losses=self.history.losses,
            validation_losses=self.history.validation_losses,
            environment=versions() | {"device": self.backbone.device.type, "processes": str(ranks.processes())},
            train_rows=len(self.task.rows("train")),
            head=list(self.task.answer_classes if self.backbone.task_heads else ()),
        )

    def _starting_heads(self) -> Tensor | None:
        """A task with the very classes of an earlier one uses that head."""
        if not isinstance(backbone := self.backbone, ClassifierBackbone):
            return None
        if self.task.answer_classes in backbone.task_heads.classes:
            return backbone.task_heads.values()
        rows = sample(
            self.course.encode(self.task, "train"), ROWS_FOR_STARTING_HEAD, self.course.seed(self.task, "head")
        )
        return torch.cat([backbone.task_heads.values(), backbone.starting_head(rows)])

    def _with_heads(self, values: Tensor | None, *, keep: bool) -> AbstractContextManager[None]:
        if values is None or (heads := self.backbone.task_heads) is None:
            return nullcontext()
        return heads.replaced(list(dict.fromkeys([*heads.classes, self.task.answer_classes])), values, keep=keep)
