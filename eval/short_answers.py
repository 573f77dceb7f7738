"""The scores of benchmarks on documents, charts and lettered choices."""

import math
import re

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.errors import require

from .words import accepted, place_of, words


def _accepted(example: Example) -> list[str]:
    return [" ".join(text.lower().split()) for text in accepted(example)]


@register_metric("anls")
class Anls(Metric):
    """DocVQA's: one less the edit distance over the longer length, or nothing if that distance reaches a half."""

    def score(self, example: Example, prediction: Prediction) -> float:
        from rapidfuzz.distance import Levenshtein

        given = " ".join(prediction.text.lower().split())
        best = max(Levenshtein.normalized_similarity(given, true) for true in _accepted(example))
        return 100 * best if best > 0.5 else 0.0


@register_metric("relaxed-accuracy")
class RelaxedAccuracy(Metric):
    """ChartQA's: a number within 5% of the true one, or else the same text."""

    def score(self, example: Example, prediction: Prediction) -> float:
        given = " ".join(prediction.text.lower().split())
        return 100.0 * any(
            given == true or abs(_number(given) - _number(true)) <= 0.05 * abs(_number(true))
            for true in _accepted(example)
        )


def _number(text: str) -> float:
    found = re.fullmatch(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(%?)", text)
    return float(found[1]) / (100 if found[2] else 1) if found else math.nan


@register_metric("letter")
class Letter(Metric):
    """The letter of the right option, alone or leading: `B`, `(B)`, `B. Paris`, `The answer is B`."""

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (_letter(prediction.text) == _letter(example.answer))

    def check(self, example: Example) -> None:
        require(_letter(example.answer) is not None, f"the answer {example.answer[:40]!r} is not an option's letter")


def _letter(text: str) -> str | None:
    found = re.match(r"(?i)(?:(?:the )?answer(?: is|:) )?\(?([a-z])(?:$|[.):\n])", text.strip())
    return found[1].upper() if found else None


@register_metric("contains")
class Contains(Metric):
    """A true answer occurs in the prediction, in whole words and whatever its letter case."""

    version = 2

    def score(self, example: Example, prediction: Prediction) -> float:
        given = words(prediction.text)
        return 100.0 * any(place_of(words(true), given) is not None for true in accepted(example))
