"""The contract of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import fmean
from typing import Any, ClassVar

from parsp_mm.data.examples import Example
from parsp_mm.data.media.boxes import Box


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a model answered."""

    text: str = ""
    """The greedy answer."""
    confidence: float | None = None
    """Where it was scored, the model's probability of writing just that."""
    loss: float = 0.0
    """For a metric with `is_loss`: the mean loss over the true answer's targets."""
    targets: int = 0
    box: Box | None = None
    """The place that the text names, if one was requested and the text can be read."""
    log_probabilities: Mapping[str, float] = field(default_factory=dict)
    """Of an answer's beginning with each of the metric's `alternatives`."""


# Far below what a test set can tell apart.
NEGLIGIBLE_POINTS = 0.5


class Fit(IntEnum):
    """How well a metric suits some answers. `parsp init` picks the highest."""

    NONE = 0
    ANY = 1
    """It scores any text."""
    SEVERAL = 2
    """Rows accept several answers."""
    VOTES = 3
    """Several people answered each question."""
    PROSE = 4
    SPEECH = 5
    FORM = 6
    """The answers have a form that it reads."""
    NEEDED = 7
    """Some rows' perfect answers are not their answers' text, as with boxes and calls."""
    ONLY = 8
    """Some rows can be scored by nothing else."""


class Metric(ABC):
    """A task's score is the weighted mean of its rows' scores, which is what lets runs be compared row by row."""

    is_loss: ClassVar[bool] = False
    """False: answers are decoded, and scores run from 0 to 100. True: nothing is decoded, and lower is better."""
    is_error: ClassVar[bool] = False
    """Answers are decoded, but lower is better."""
    finds_facts: ClassVar[bool] = False
    """It finds a short answer inside a free one, which suits a model that was never shown the answers' form."""
    request: ClassVar[str] = ""
    """The `request` of rows that have none."""
    version: ClassVar[int] = 1
    """Raise it when the same answer would get another score. A stored task goes on being scored only if its stored
    answers keep their scores."""
    spare_tokens: ClassVar[int] = 3
    """Decoded beyond the longest true answer, so that an answer that runs on is not cut back into a hit."""

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        """How well it suits these rows, each of which is one question. A subclass does not inherit the claim."""
        return Fit.NONE

    @abstractmethod
    def score(self, example: Example, prediction: Prediction) -> float:
        """Of one row."""

    def prepare(self, examples: Sequence[Example]) -> None:
        """Called with all the rows that are about to be scored, for a score that depends on the whole set."""
        return

    def weight(self, example: Example, prediction: Prediction) -> float:
        """Of one row in the mean."""
        return 1.0

    def check(self, example: Example) -> None:
        """Raise `ParspError` for a row that cannot be scored. It is called before any training."""
        return

    def alternatives(self, example: Example) -> Sequence[str]:
        """Answers whose probabilities the metric wants."""
        return ()

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        """JSON to store with the row, under `details`."""
        return {}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        """Further figures, from a task's stored rows."""
        return {}


def keeps_score(metric: Metric, questions: Sequence[Example], stored: Sequence[Mapping[str, Any]]) -> bool:
    """Whether answers that were scored under another `version` get the same mean now, so that both compare."""
    # Only an answer's text is stored.
    if metric.is_loss or len(questions) != len(stored):
        return not stored
    metric.prepare(questions)
    pairs = [(example, Prediction(text=row["prediction"])) for example, row in zip(questions, stored, strict=True)]
    weights = [row["weight"] and metric.weight(*pair) for pair, row in zip(pairs, stored, strict=True)]
    now = fmean([metric.score(*pair) for pair in pairs], weights)
    return abs(now - fmean([row["score"] for row in stored], [row["weight"] for row in stored])) <= NEGLIGIBLE_POINTS
