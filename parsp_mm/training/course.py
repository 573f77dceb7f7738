"""A model with its run: what it has learned, what is remembered of that, and how it scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Prediction
from parsp_mm.data.task import SPLITS, Task
from parsp_mm.errors import from_settings, require, unknown
from parsp_mm.hashing import derive_seed, sample
from parsp_mm.methods.baselines.full import Full
from parsp_mm.methods.method import Method, make_method
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.loading import (
    at_revision,
    bind,
    commit_of,
    load_skeleton,
    load_weights,
    loading,
    tokenizer_fingerprint,
)
from parsp_mm.model.peft_models import TEMPLATE, adapter_file, base_of, taken_off, with_adapter
from parsp_mm.model.stopping import make_end_reachable
from parsp_mm.model.templates import read_template
from parsp_mm.model.wording import wording_of
from parsp_mm.protection.capacity import capacity_warnings
from parsp_mm.protection.deltas import merge, to_tensors
from parsp_mm.protection.drift import drift
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.pooling import prototype_digests
from parsp_mm.registry import metrics, objectives, split_file_reference
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import (
    BASE_ANSWERS,
    STARTING_ADAPTER,
    Base,
    Entry,
    Record,
    Setup,
    apart_file,
    memory_file,
    without_secrets,
)
from parsp_mm.store.restoring import apply_updates, limit_rows, load_base, make_ready, require_consent, stage_after
from parsp_mm.store.starting_adapter import as_deltas
from parsp_mm.store.summed import keep_summed
from parsp_mm.store.undoing import steps_before, truncate
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.general import OWN_ANCHOR, General
from parsp_mm.training.loop import Training
from parsp_mm.training.rebuilding import mend_memory
from parsp_mm.training.scoring import Scored, Scorer
from parsp_mm.training.workspace import Workspace


def _recorded_name(name: str) -> str:
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


class Course:
    """Its tasks are learned in sessions. A step that fails changes nothing."""

    def __init__(self, backbone: Backbone, method: Method, run: RunFolder) -> None:
        self.backbone = backbone
        backbone.keep_remainders()
        self.method = method.settled(backbone)
        self.run = run
        self.scorer = Scorer(backbone, run)
        self.workspace = Workspace()
        self.is_training = False
        self.record.setup.wording = wording_of(backbone)
        if not backbone.task_heads and isinstance(backbone.prompter.source, str):
            self.record.setup.chat_template = backbone.prompter.source
        self.record.setup.method |= self.method.to_dict()
        self.record.first_settings = self.record.first_settings or self.record.setup.chosen
        self.method.require_use_of(self.record.setup.training)

    @classmethod
    def start(cls, model: Any, processor: Any, adapter: str | type[Adapter], method: Method, setup: Setup) -> "Course":
        ranks.require_known_launcher()
        with taken_off(model) as (model, factors):
            backbone = bind(adapter, model.eval(), processor, **setup.prompting)
            make_ready(backbone, setup)
            starting = as_deltas(backbone, factors)
            method.check(backbone)
            setup.quantization = "nf4" if backbone.is_quantised else None
            method.require_fit_for(setup.quantization, setup.training["encoders"])
            method.settled(backbone).require_use_of(setup.training)
            check_before_training(backbone)
        without_adapter = backbone.fingerprint() if starting else None
        merge(backbone.weights, starting)
        make_end_reachable(backbone)
        name = model.name_or_path
        setup.model = _recorded_name(name)
        setup.dtype, setup.revision = backbone.dtype_name, commit_of(name, setup.revision)
        units = {block.key: block.units for block in backbone.blocks}
        base = Base(
            fingerprint=backbone.fingerprint(),
            size=backbone.size,
            units=units,
            tokenizer=tokenizer_fingerprint(backbone),
            processor=backbone.processor_fingerprint(),
            without_adapter=without_adapter,
        )
        run = RunFolder(Record(setup=setup, base=base))
        if starting:
            run.add(STARTING_ADAPTER, to_tensors(starting))
        return cls(backbone, method, run)

    @classmethod
    def from_base(cls, adapter: str | type[Adapter], method: Method, setup: Setup, device: str) -> "Course":
        given = setup.model, setup.revision
        if base := base_of(*given):
            setup.model, setup.revision = base
            setup.chat_template = setup.chat_template or read_template(adapter_file(given[0], TEMPLATE, given[1]))
        # Wrong settings should not wait for the weights.
        skeleton = load_skeleton(place := at_revision(setup.model, setup.revision), adapter, setup.processor)
        method.check_settings(skeleton, setup.training)
        method.require_fit_for(setup.quantization, setup.training["encoders"])
        model = load_weights(place, skeleton, setup.dtype, device, setup.seed, setup.quantization)
        setup.processor = without_secrets(setup.processor)
        model.name_or_path = setup.model
        if base:
            with loading(given[0], "adapter"):
                model = with_adapter(model, *given)
        course = cls.start(model, skeleton.processor, adapter, method, setup)
        course.record.base.adapter = base and _recorded_name(given[0])
        return course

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
        run = RunFolder.open(folder, hold=True)
        if after is not None and (stage := stage_after(run, after)) < len(run.record.tasks):
            truncate(run, steps_before(run.record, stage))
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
        if reading_only:
            method.require_mergeable()
        method.require_fit_for()
        backbone = load_base(run, model, device, trust_code)
        check_before_training(backbone)
        apply_updates(run, backbone, len(run.record.tasks))
        return cls(backbone, method, run)

    @property
    def record(self) -> Record:
        return self.run.record

    @property
    def stage(self) -> int:
        return len(self.record.tasks)

    @property
    def fingerprint(self) -> str:
        return self.record.tasks[-1].fingerprint if self.record.tasks else self.record.base.fingerprint

    def protect(self, anchor: Task, *, is_default: bool = False) -> None:
        require(bool(anchor.digests()), f"anchor '{anchor.name}' needs train rows, test rows or both")
        entry = Entry(**self.describe(anchor), stage=self.stage, is_default=is_default)
        self.mend_memory()
        if not is_default and self.method.writes_own_anchor:
            self.protect_something()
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

    def score_now(self, entries: list[Entry]) -> None:
        with self.answering():
            scored = self.scorer.score_again(entries, self.workspace, Scratch())
        for name, rows in scored.items():
            self.scorer.enter(self.stage, name, rows)

    def score_aside(self, task: Task) -> Scored:
        with self.answering():
            return self.scorer.score(task, self.workspace, Scratch())

    def predict(self, example: Example, limit: int) -> Prediction:
        if (row := self.backbone.encode(example)).was_cut:
            notice("The prompt is over the limit of tokens, and was shortened.")
        with self.answering():
            return self.backbone.read(example, answer(self.backbone, [row], limit)[0])

    @contextmanager
    def answering(self) -> Iterator[None]:
        # During a task, its update is on the model already.
        kept_apart = {} if self.is_training else self.kept_apart()
        with (
            self.backbone.evaluating(),
            self.backbone.exactly(),
            self.backbone.mixing_types() if self.is_training else nullcontext(),
            self.method.answering(self.backbone, kept_apart),
        ):
            yield

    def require_idle(self) -> None:
        require(not self.is_training, "a task is in training; leave the `constrained` block first")

    def require_untouched(self) -> None:
        self.require_idle()
        require(
            self.backbone.fingerprint() == self.fingerprint,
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
        settings = from_settings(Training, {**setup.training, **training}, "training")
        require(settings.encoders == setup.training["encoders"], "training.encoders cannot change within a run")
        changed.require_use_of(asdict(settings))
        setup.training, setup.max_tokens = asdict(settings), max_tokens or setup.max_tokens
        self.method, setup.method = changed, setup.method | changed.to_dict()
        limit_rows(self.backbone, setup.max_tokens)

    def commit(self, path: Path) -> None:
        if not (self.is_training or ranks.is_sharded()):
            keep_summed(self.run, self.backbone)
        self.run.commit(path)

    def load_base(self) -> Backbone:
        backbone = load_base(self.run, None, str(self.backbone.device), trust_code=True)
        backbone.shares_prefixes = self.backbone.shares_prefixes
        return backbone

    def mend_memory(self) -> None:
        mend_memory(self.run, self.backbone, self.load_base, self.scorer.known)

    def protect_something(self) -> None:
        is_bare = self.method.protects_anchors and self.record.memory is None and not self.backbone.task_heads
        if is_bare and (anchor := self._general.anchor(self.method)).train:
            self.protect(anchor, is_default=True)

    def note_base_answers(self) -> None:
        is_due = self.stage == 0 and not self.backbone.task_heads and not self.run.has(BASE_ANSWERS)
        if is_due and (answers := self._general.answers()):
            self.run.add(BASE_ANSWERS, answers)

    def drift(self) -> dict[str, float]:
        return drift(self.backbone, self.run.tensors(BASE_ANSWERS)) if self.run.has(BASE_ANSWERS) else {}

    @property
    def _general(self) -> General:
        return General(self.backbone, self.fingerprint)

    def describe(self, task: Task) -> dict[str, Any]:
        """Checks every row too, before any work is done."""
        self.require_untouched()
        require(not self.record.has_entry(task.name), f"the run already has a task or anchor named '{task.name}'")
        metric = metrics.get(task.metric)
        names = ["auto", *objectives.entries()]
        require(task.objective in names, unknown("objective", task.objective, names))
        if repeated := task.test_rows_in_train():
            notice(f"{task.name}: {repeated} of {len(task.rows('test'))} test rows also occur in its train rows")
        if task.metric == "accuracy" and not all(row.answer for row in task.questions):
            notice(f"Warning: {task.name} has places for answers, which accuracy scores as 0; set metric: grounding")
        return {
            **self.record.setup.chosen,
            "test_rows_in_train": repeated,
            "settings": task.settings(),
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

    def remember(self, task: Task, scratch: Scratch, *, taught: bool = False) -> Memory | None:
        if (memory := self.memory()) is None:
            return None
        if task.name == OWN_ANCHOR:
            return self._general.memory(memory, task)
        rows, seed = self.encode(task, "train"), self.seed(task, "memory")
        self.backbone.prepare(sample(rows, memory.rows, seed))
        scratch = scratch.within(memory.settings, self.record.remembered, rows, seed)
        tensors = scratch.cached_tensors(
            "subspaces", lambda: memory.after_step(self.backbone, rows, seed, task, taught=taught).tensors
        )
        return replace(memory, tensors=tensors)

    def keep(self, task: Task, entry: Entry, memory: Memory | None) -> None:
        self.scorer.known[task.name] = task
        if memory is not None:
            entry.protected, entry.capacity = True, self.method.capacity(memory)
            known = {one for step in self.record.remembered for one in step.prototypes}
            entry.prototypes = [one for one in prototype_digests(memory) if one not in known]
            names, shares = [one.name for one in self.record.remembered], self.method.coverage(memory)
            entry.coverage = dict(zip(names[len(names) - len(shares) :], shares, strict=True))
            for warning in capacity_warnings(entry.coverage, entry.capacity) if shares else ():
                notice(f"  Warning: {warning}")
            for count in range(1, len(self.record.remembered) - self.record.setup.training["undo_depth"]):
                if count not in self.record.lasting_memories:
                    self.run.discard(memory_file(count))
            self.record.memory = memory_file(len(self.record.remembered))
            self.run.add(self.record.memory, memory.tensors)

    def encode(self, task: Task, split: str) -> list[Encoded]:
        return self.workspace.encode(self.backbone, task, split, self.fingerprint)

    def seed(self, task: Task, use: str) -> int:
        return derive_seed(self.record.setup.seed, task.name, use)
