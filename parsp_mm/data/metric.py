"""The contract of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from parsp_mm.data.examples import Example
from parsp_mm.data.media.boxes import Box


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a model answered."""

    text: str = ""
    """The greedy answer."""
    loss: float = 0.0
    """For a metric with `is_loss`: the mean loss over the true answer's targets."""
    targets: int = 0
    box: Box | None = None
    """The place that the text names, if one was requested and the text can be read."""
    log_probabilities: Mapping[str, float] = field(default_factory=dict)
    """Of an answer's beginning with each of the metric's `alternatives`."""


class Metric(ABC):
    """A task's score is the weighted mean of its rows' scores, which is what lets runs be compared row by row."""

    is_loss: ClassVar[bool] = False
    """False: answers are decoded, and scores run from 0 to 100. True: nothing is decoded, and lower is better."""
    is_error: ClassVar[bool] = False
    """Answers are decoded, but lower is better."""
    request: ClassVar[str] = ""
    """The `request` of rows that have none."""
    version: ClassVar[int] = 1
    """Raise it when the same answer would get another score. A stored run then takes no new scores under it."""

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
