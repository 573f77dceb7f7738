"""The session: begin a task, let anyone train it, then finish or discard it."""

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import PurePath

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
from parsp_mm.protection.damped import DampedUpdate
from parsp_mm.protection.deltas import Delta, from_tensors, merged, scaled, to_tensors
from parsp_mm.protection.head_update import WithHeads
from parsp_mm.protection.moments import Moments
from parsp_mm.protection.trimming import trim_matching
from parsp_mm.protection.updates import Update, attached
from parsp_mm.scratch import Scratch
from parsp_mm.store.record import Learned, apart_file, heads_file, labels_file, update_file, versions
from parsp_mm.store.replay import keep_in_reservoir, keep_share, kept_tasks
from parsp_mm.store.results import Scoring
from parsp_mm.training.checkpoints import Checkpoints
from parsp_mm.training.corrections import Asked, rows_of_correction
from parsp_mm.training.course import Course
from parsp_mm.training.drift_control import (
    is_prose,
    is_small,
    leads,
    share_within_budget,
    to_take_back,
    warn_of_drift,
)
from parsp_mm.training.frozen_layers import FrozenLayers
from parsp_mm.training.learned import OwnScore, score_own_rows, shortfall
from parsp_mm.training.loop import TaskTrainer, Training, answer_loss
from parsp_mm.training.maps import with_decoy
from parsp_mm.training.mislabelled import mislabelled
from parsp_mm.training.snapshots import History

ROWS_FOR_STARTING_HEAD = 1024
ROWS_FOR_TRIMMING = 256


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
        self._drift_is_incidental = False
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
        count = course.method.frozen_layers(self.backbone)
        rows, has_documents = course.encode(task, "train"), any(row.is_document for row in task.rows("train"))
        documents = rows if has_documents and course.record.setup.training["sentences"] else []
        self._sentences = {row: sentences_of(self.backbone.prompter, row) for row in documents}
        self._frozen = FrozenLayers.below(self.backbone, count, [*rows, *chain(*self._sentences.values())])
        with ExitStack() as undo:
            undo.enter_context(self.backbone.exactly())
            if self._frozen.count:
                undo.enter_context(self._frozen.serving())
            undo.enter_context(self._with_heads(self._starting_heads(), keep=False))
            self.update = self._begin_update()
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
        self.lr = task.lr or method.learning_rate(self.backbone)
        notice(f"  learning rate {self.lr:g}, {sum(one.numel() for one in self.parameters):,} trained weights")
        old = self._kept_rows
        margin = method.label_margin(corrects=task.corrects)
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
            reservoir=self._as_trained(old) if method.reservoir else (),
            sentences=self._sentences,
            objective=partial(answer_loss, margin=margin, looking=settings.looking_weight),
        )
        rows = self._rows_to_train(skips=settings.skip_mislabelled)
        rows = rows + ([] if method.reservoir else old)
        # A document is there to be learned by heart, and long answers are made of the same text as general ones.
        is_restrained = not is_prose(task, rows)
        if isinstance(self.update, DampedUpdate) and is_restrained and is_small(rows) and not task.corrects:
            self._drift_is_incidental = True
            self.update.start_from(to_take_back(course, settings.drift_target))
        validation = self._as_trained(course.encode(task, "validation"))
        self.history = trainer.train(self.parameters, self._as_trained(rows), validation)
        if is_restrained:
            self.update.restrain(partial(leads, self.backbone, rows))
        boxed = [row for row in rows if row.focus]
        trim_matching(self.backbone, self.update, sample(boxed, ROWS_FOR_TRIMMING, course.seed(task, "trimming")))

    def hand_over(self) -> None:
        """To a trainer of the user's."""
        self.update.penalise_gradients(self._undo)

    def discard(self) -> None:
        self._undo.close()

    def finish(self) -> None:
        """Merge, remember and score. If any of that fails, the session is discarded."""
        course, task, weights = self.course, self.task, self.backbone.weights
        with self._undo:
            deltas, kept_apart = self.update.deltas(), self.update.kept_apart()
            heads = self.update.trained_heads() if isinstance(self.update, WithHeads) else None
        course.require_untouched()
        norm = self._checked_norm(deltas, kept_apart)
        share = share_within_budget(course, task.name, deltas)
        deltas, norm = scaled(deltas, share), norm * share
        with merged(weights, deltas), self._with_heads(heads, keep=True):
            entry = self._entry(norm)
            scratch = course.workspace.work.within(entry.fingerprint, entry)
            with self._frozen.serving():
                memory = course.remember(task, scratch)
            if isinstance(memory, Moments):
                names = [one.name for one in course.record.remembered]
                entry.disturbance = dict(zip(names, memory.disturbance(deltas), strict=False))
            course.scorer.known[task.name] = task
            earlier = course.record.tasks if self._scoring == "all" else []
            anchors = [] if self._scoring == "minimal" else course.record.anchors
            if self._correction:
                course.scorer.find_covered(entry, self._correction, course.workspace)
            with course.method.answering(self.backbone, kept_apart):
                own = self._score_own_rows(entry, scratch)
                scored = course.scorer.score_again([*earlier, entry, *anchors], course.workspace, scratch, entry.covers)
                entry.drift = course.drift()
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
        if kept_apart:
            course.run.add(apart_file(course.stage), kept_apart)
        if heads is not None:
            course.run.add(heads_file(course.stage), {"values": heads})
        keep_share(course.run, task.rows("train"), course.method.replay, course.seed(task, "replay"))
        if course.method.reservoir:
            keep_in_reservoir(course.run, task.rows("train"), course.method.reservoir, course.seed(task, "replay"))
        course.keep(task, entry, memory)

    def _as_trained(self, rows: list[Encoded]) -> list[Encoded]:
        is_guided = self.course.record.setup.training["looking_weight"]
        return [with_decoy(self.backbone, row) for row in rows] if is_guided else rows

    def _asked(self) -> list[Asked]:
        with self.course.answering():
            return rows_of_correction(self.backbone, self.task)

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
        layer = self.course.method.judging_layer(self.backbone) or skips * (2 * len(self.backbone.layouts) // 3)
        if not layer or self.task.corrects or len(rows) != len(examples):
            return rows
        wrong = mislabelled(self.backbone, layer, rows)
        # A run folder names no folder of the machine that made it.
        self._doubted = [PurePath(examples[at].origin).name for at, row in enumerate(rows) if row in wrong]
        if self._doubted:
            fate = "are skipped" if skips else "are trained all the same; training.skip_mislabelled: true skips them"
            notice(
                f"  {len(self._doubted)} of {len(rows)} rows look mislabelled, such as {self._doubted[0]}. "
                f"The report lists them. They {fate}."
            )
        return [row for row in rows if not (skips and row in wrong)]

    def _begin_update(self) -> Update:
        course = self.course
        lesson = Lesson(
            adapter=self.backbone,
            rows=course.encode(self.task, "train"),
            seed=course.seed(self.task, "region"),
            memory=course.memory(),
            scratch=self.scratch,
            earlier_deltas=lambda: (
                from_tensors(course.run.tensors(update_file(at + 1))) for at in range(course.stage)
            ),
            kept_apart=course.kept_apart(),
            corrects=self.task.corrects,
            is_prose=is_prose(self.task, course.encode(self.task, "train")),
            sentences=list(chain(*self._sentences.values())),
            is_guided=bool(course.record.setup.training["looking_weight"])
            and any(row.focus for row in course.encode(self.task, "train")),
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
            drift_is_incidental=self._drift_is_incidental,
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
