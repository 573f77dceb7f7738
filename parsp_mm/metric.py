"""The contract of a metric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from parsp_mm.data import Example


@dataclass(frozen=True, kw_only=True)
class Prediction:
    text: str = ""
    """The greedy answer."""
    loss: float = 0.0
    """For a metric with `is_loss`: the mean loss over the true answer's targets."""
    targets: int = 0


class Metric(ABC):
    """A task's score is the weighted mean of its rows' scores, which is what lets runs be compared row by row."""

    is_loss: ClassVar[bool] = False
    """False: answers are decoded, and scores run from 0 to 100. True: nothing is decoded, and lower is better."""

    @abstractmethod
    def score(self, example: Example, prediction: Prediction) -> float: ...

    def weight(self, example: Example, prediction: Prediction) -> float:
        return 1.0
