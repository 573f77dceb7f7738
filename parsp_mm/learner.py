"""The `Learner`: a model, a method, and all that they have learned."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parsp_mm import ranks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.check import check_before_training
from parsp_mm.backbone.loading import bind, load_skeleton, load_weights
from parsp_mm.data import Example
from parsp_mm.errors import from_settings, require
from parsp_mm.evaluation import mean_score
from parsp_mm.hashing import fingerprint
from parsp_mm.media.rows import with_checked_media
from parsp_mm.method import Method, make_method
from parsp_mm.metric import Prediction
from parsp_mm.registry import adapters, anchor_reference, methods
from parsp_mm.runs.exporting import export_model
from parsp_mm.runs.folder import RunFolder
from parsp_mm.runs.record import Base, Record, Setup, without_secrets
from parsp_mm.runs.restoring import apply_updates, load_base, require_consent, stage_after
from parsp_mm.task import Task
from parsp_mm.teaching import Teacher
from parsp_mm.training import Training

MethodChoice = str | Mapping[str, Any] | Method


class Learner:
    """Teaches `model` one task after another, in place."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        adapter: str | type[Adapter] = "auto",
        method: MethodChoice = "parsp",
        training: Mapping[str, Any] | None = None,
        seed: int = 0,
        system: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        ranks.require_whole_weights()
        chosen = _as_method(method)
        fitted = bind(adapter, model.eval(), processor, system=system, max_tokens=max_tokens)
        chosen.check(fitted)
        check_before_training(fitted)
        name = model.name_or_path
        setup = Setup(
            model=str(Path(name).resolve()) if name and Path(name).is_dir() else name,
            adapter=anchor_reference(adapter, Path()) if isinstance(adapter, str) else adapters.name_of(adapter),
            method={"name": _method_name(method), **chosen.to_dict()},
            training=asdict(from_settings(Training, training or {}, "training")),
            seed=seed,
            dtype=fitted.dtype_name,
            system=system,
            max_tokens=max_tokens,
            processor={},
        )
        units = {block.key: block.units for block in fitted.blocks}
        base = Base(fingerprint=fingerprint(model), size=fitted.size, units=units)
        self._teacher = Teacher(fitted, chosen, RunFolder(Record(setup=setup, base=base)))

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        *,
        adapter: str | type[Adapter] = "auto",
        method: MethodChoice = "parsp",
        training: Mapping[str, Any] | None = None,
        dtype: str = "auto",
        device: str = "auto",
        processor: Mapping[str, Any] | None = None,
        seed: int = 0,
        system: str | None = None,
        max_tokens: int | None = None,
    ) -> "Learner":
        """From a hub name or a folder. `processor` holds its options; the other settings are the constructor's."""
        # Wrong settings should not wait for the weights.
        chosen = _as_method(method)
        from_settings(Training, training or {}, "training")
        skeleton = load_skeleton(str(model), adapter, processor or {})
        chosen.check(skeleton)
        weights = load_weights(str(model), skeleton.auto_class, dtype, device, seed)
        learner = cls(
            weights,
            skeleton.processor,
            adapter=adapter,
            method=method,
            training=training,
            seed=seed,
            system=system,
            max_tokens=max_tokens,
        )
        learner._teacher.record.setup.processor = without_secrets(processor or {})
        return learner

    @classmethod
    def load(
        cls, folder: str | Path, *, model: str | Path | None = None, device: str = "auto", trust_code: bool = False
    ) -> "Learner":
        """Open a stored run. `model` says where the base model is, if it has moved."""
        run = RunFolder.open(folder)
        require_consent(run.record.setup.method["name"], trust_code)
        method = make_method(run.record.setup.method)
        adapter = load_base(run, model, device, trust_code)
        check_before_training(adapter)
        apply_updates(run, adapter, stage_after(run, None))
        learner = cls.__new__(cls)
        learner._teacher = Teacher(adapter, method, run)
        return learner

    @property
    def model(self) -> Any:
        return self._teacher.adapter.model

    @property
    def processor(self) -> Any:
        return self._teacher.adapter.processor

    @property
    def results(self) -> dict[str, Any]:
        """What `results.json` holds."""
        return self._teacher.run.results

    def protect(self, anchor: Task) -> None:
        """Protect the anchor's train rows, and score its test rows now and after every task."""
        self._teacher.protect(_as_task(anchor))

    def learn(self, task: Task) -> dict[str, float | None]:
        """Learn a task, and return the scores of every task and anchor after it."""
        self._teacher.learn(_as_task(task))
        return dict(self._teacher.record.scores[-1])

    @contextmanager
    def constrained(self, task: Task) -> Iterator[Any]:
        """Learn a task in a loop of your own. Build the optimiser inside the block, from the model that it yields.

        On leaving, the update is merged and the task remembered and scored; after an exception it is discarded.
        """
        require(not self._teacher.method.keeps_rows, "replay needs `learn`; in your own loop, mix in old rows yourself")
        with self._teacher.attempt(_as_task(task)):
            yield self.model

    def encode(self, task: Task, split: str = "train") -> list[dict[str, list[int]]]:
        """Rows as `learn` would see them, with `input_ids`, `attention_mask` and `labels`, for a loop of your own."""
        rows = self._teacher.workspace.encode(self._teacher.adapter, task, split)
        require(not any(row.medium for row in rows), "`encode` takes text rows; give media to `learner.processor`")
        return [
            {
                "input_ids": [*row.prompt, *row.targets],
                "attention_mask": [1] * (row.length + 1),
                "labels": [-100] * len(row.prompt) + list(row.targets),
            }
            for row in rows
        ]

    def evaluate(self, task: Task) -> float:
        """The score on a task's test rows. It does not become part of the run."""
        return mean_score(self._teacher.score_aside(_as_task(task)))

    def ask(self, prompt: str | Example, *, max_new_tokens: int = 128) -> str:
        return self.predict(prompt, max_new_tokens=max_new_tokens).text.strip()

    def predict(self, prompt: str | Example, *, max_new_tokens: int = 128) -> Prediction:
        """As `ask`, and for an example that requests a place, with that place in the image's pixels."""
        adapter = self._teacher.adapter
        example = with_checked_media(Example(prompt) if isinstance(prompt, str) else prompt)
        with self._teacher.answering():
            return adapter.read(example, adapter.answer([adapter.encode(example)], max_new_tokens)[0])

    def save(self, folder: str | Path) -> None:
        """Store the run with its report: in a new folder, or in the one it was loaded from or last saved to."""
        self._teacher.run.commit(Path(folder))
        # A bare image with only torch and transformers can still train and store a run.
        if find_spec("matplotlib"):
            from parsp_mm.report.pages import write_run_report

            write_run_report(self._teacher.run)

    def export(self, folder: str | Path) -> None:
        """A plain checkpoint with its processor."""
        self._teacher.require_idle()
        self._teacher.method.require_mergeable()
        export_model(self._teacher.adapter, Path(folder))


def teacher_of(learner: Learner) -> Teacher:
    """For the stream runner, which commits between steps."""
    return learner._teacher


def _as_task(task: Task) -> Task:
    require(isinstance(task, Task), f"expected a Task(name, train, test), not a {type(task).__name__}")
    return task


def _as_method(choice: MethodChoice) -> Method:
    return (
        choice if isinstance(choice, Method) else make_method({"name": choice} if isinstance(choice, str) else choice)
    )


def _method_name(choice: MethodChoice) -> str:
    if isinstance(choice, Method):
        return methods.name_of(type(choice))
    return anchor_reference(choice if isinstance(choice, str) else choice.get("name", "parsp"), Path())
