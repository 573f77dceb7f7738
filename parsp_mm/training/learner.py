"""The `Learner`: a model, a method, and all that they have learned."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

from parsp_mm import ranks
from parsp_mm.data.boundaries import divided
from parsp_mm.data.examples import Example
from parsp_mm.data.media_rows import with_checked_media
from parsp_mm.data.metric import Prediction
from parsp_mm.data.task import Task
from parsp_mm.errors import from_settings, require
from parsp_mm.methods.method import Method, make_method
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.evaluation import mean_score
from parsp_mm.model.scaling import Neurons, located, scaled_units
from parsp_mm.model.templates import read_template
from parsp_mm.registry import adapters, anchor_reference, methods
from parsp_mm.store.folder import RunFolder, locked
from parsp_mm.store.record import Setup
from parsp_mm.training.course import Course
from parsp_mm.training.forgetting import forget
from parsp_mm.training.history import undo
from parsp_mm.training.loop import Training
from parsp_mm.training.merging import merge_runs
from parsp_mm.training.references import frozen_twin, open_to_trainers
from parsp_mm.training.session import Session
from parsp_mm.training.shipping import ship

MethodChoice = str | Mapping[str, Any] | Method


class Learner:
    """Teaches `model` one task after another, in place."""

    _reference: Any = None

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
        chat_template: str | Path | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        setup = _setup(adapter, method, training, seed=seed, system=system, max_tokens=max_tokens)
        setup.chat_template, setup.template_options = read_template(chat_template), dict(template_options or {})
        self._course = Course.start(model, processor, adapter, _as_method(method), setup)

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        *,
        adapter: str | type[Adapter] = "auto",
        method: MethodChoice = "parsp",
        training: Mapping[str, Any] | None = None,
        revision: str | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        device: str = "auto",
        processor: Mapping[str, Any] | None = None,
        seed: int = 0,
        system: str | None = None,
        max_tokens: int | None = None,
        chat_template: str | Path | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> "Learner":
        """From a hub name or a folder. `processor` holds its options; the other settings are the constructor's."""
        setup = _setup(adapter, method, training, seed=seed, system=system, max_tokens=max_tokens)
        setup.chat_template, setup.template_options = read_template(chat_template), dict(template_options or {})
        setup.model, setup.dtype, setup.processor = str(model), dtype, dict(processor or {})
        setup.revision, setup.quantization = revision, quantization
        return cls._of(Course.from_base(adapter, _as_method(method), setup, device))

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: str | Path | None = None,
        device: str = "auto",
        trust_code: bool = False,
        after: str | None = None,
    ) -> "Learner":
        """Open a stored run. `model` says where the base model is, if it has moved, and `after` names a task."""
        return cls._of(Course.open(folder, model, device, trust_code, after))

    @classmethod
    def merge(
        cls,
        runs: Sequence["str | Path | Learner"],
        *,
        model: str | Path | None = None,
        device: str = "auto",
        trust_code: bool = False,
    ) -> "Learner":
        """One learner from run folders or learners on the same base, with no rows. Save it before they change."""
        require(not isinstance(runs, str | Path), "a merge takes a list of runs")
        known: dict[str, Task] = {}
        for course in (one._course for one in runs if isinstance(one, Learner)):
            course.require_untouched()
            known |= course.scorer.known
        opened = [one._course.run.copy() if isinstance(one, Learner) else RunFolder.open(one) for one in runs]
        is_trusted = trust_code or all(isinstance(one, Learner) for one in runs)
        return cls._of(merge_runs(opened, model, device, is_trusted, known))

    @classmethod
    def _of(cls, course: Course) -> "Learner":
        learner = cls.__new__(cls)
        learner._course = course
        return learner

    @property
    def model(self) -> Any:
        """The transformers model, with all that it has learned."""
        return self._course.backbone.model

    @property
    def processor(self) -> Any:
        """Its tokenizer or processor."""
        return self._course.backbone.processor

    @property
    def results(self) -> dict[str, Any]:
        """What `results.json` holds."""
        return self._course.run.results

    def protect(self, anchor: Task) -> None:
        """Protect the anchor's train rows, and score its test rows now and after every task."""
        self._course.protect(_as_task(anchor))

    def learn(self, task: Task) -> dict[str, float | None]:
        """Learn a task, and return the scores of every task and anchor after it."""
        for part in divided(_as_task(task)):
            with Session(self._course, part) as session:
                session.train()
        return dict(self._course.record.scores[-1])

    def undo(self, to: str | None = None) -> None:
        """Take back the last task or anchor with its settings, or all after `to`. It loads the base model again."""
        undo(self._course, to)

    def forget(self, name: str) -> None:
        """Take out any task or anchor, as if it had never been there. The steps after it are taught again."""
        forget(self._course, name)

    def configure(self, *, method: Mapping[str, Any] | None = None, training: Mapping[str, Any] | None = None) -> None:
        """Change some keys for the tasks to come."""
        self._course.require_idle()
        self._course.change(method or {}, training or {})

    @contextmanager
    def constrained(self, task: Task) -> Iterator[Any]:
        """Learn a task in a loop of your own. Build the optimiser inside the block, from the model that it yields.

        On leaving, the update is merged and the task remembered and scored; after an exception it is discarded.
        """
        require(not self._course.method.keeps_rows, "replay needs `learn`; in your own loop, mix in old rows yourself")
        require(not ranks.is_sharded(), "a sharded model is taught by `learn`; launch your own loop without FSDP")
        self._course.require_idle()
        try:
            with self._course.backbone.exactly():
                self._reference = frozen_twin(self.model)
                with (
                    Session(self._course, _as_task(task)) as session,
                    open_to_trainers(self._course.backbone, self._reference),
                ):
                    session.hand_over()
                    yield self.model
        finally:
            self._reference = None

    @property
    def reference(self) -> Any:
        """Inside `constrained`, the model as it stood when the task began. It shares the model's frozen weights."""
        require(self._reference is not None, "there is a reference model only inside a `constrained` block")
        return self._reference

    def encode(self, task: Task, split: str = "train") -> list[dict[str, list[int]]]:
        """Rows as `learn` would see them, with `input_ids`, `attention_mask` and `labels`, for a loop of your own."""
        rows = self._course.encode(task, split)
        require(not any(row.media for row in rows), "`encode` takes text rows; give media to `learner.processor`")
        return [
            {
                "input_ids": [*row.tokens, *row.closing],
                "attention_mask": [1] * (len(row.tokens) + len(row.closing)),
                "labels": [
                    token if weight else -100 for token, weight in zip_longest(row.tokens + row.closing, row.trained)
                ],
            }
            for row in rows
        ]

    def evaluate(self, task: Task) -> float:
        """The score on a task's test rows. It does not become part of the run."""
        return mean_score(self._course.score_aside(_as_task(task)))

    @contextmanager
    def scaled(self, neurons: Neurons, factor: float = 0.0) -> Iterator[None]:
        """Inside, these FFN neurons' activations are multiplied by the factor. By default they are silent."""
        with scaled_units(located(self._course.backbone, neurons), factor):
            yield

    def ask(self, prompt: str | Example, *, max_new_tokens: int = 128) -> str:
        """The greedy answer."""
        return self.predict(prompt, max_new_tokens=max_new_tokens).text.strip()

    def predict(self, prompt: str | Example, *, max_new_tokens: int = 128) -> Prediction:
        """As `ask`, and for an example that requests a place, with that place in the image's pixels."""
        example = with_checked_media(Example(prompt) if isinstance(prompt, str) else prompt)
        return self._course.predict(example, max_new_tokens)

    def save(self, folder: str | Path) -> None:
        """Store the run with its report: in a new folder, or in the one it was loaded from or last saved to."""
        with locked(Path(folder)):
            self._course.commit(Path(folder))
            # A bare image with only torch and transformers can still train and store a run.
            if find_spec("matplotlib"):
                from parsp_mm.report.pages import write_run_report

                write_run_report(self._course.run)

    def export(
        self,
        folder: str | Path,
        *,
        lora: bool = False,
        rank: int | None = None,
        dtype: str | None = None,
        gguf: bool = False,
    ) -> None:
        """A plain checkpoint, a PEFT adapter for the base with `lora`, or a GGUF file with `gguf`. Each is verified."""
        ship(self._course, Path(folder), lora=lora, rank=rank, dtype=dtype, gguf=gguf)


def _setup(
    adapter: str | type[Adapter], method: MethodChoice, training: Mapping[str, Any] | None, **others: Any
) -> Setup:
    return Setup(
        adapter=anchor_reference(adapter, Path()) if isinstance(adapter, str) else adapters.name_of(adapter),
        method={"name": _method_name(method), **_as_method(method).to_dict()},
        training=asdict(from_settings(Training, training or {}, "training")),
        **others,
    )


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
