"""Metrics for labels, short answers and documents."""

import string
from collections.abc import Sequence

import regex

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.metric import Fit

from .words import accepted, begins_with, folded, words

INSIDE_A_WORD = regex.compile(r"(?<=\p{L})\p{P}(?=\p{L})")


@register_metric("accuracy")
class Accuracy(Metric):
    """The greedy answer equals a true one, but for its letter case and the spaces around it."""

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.ANY

    def score(self, example: Example, prediction: Prediction) -> float:
        # What people answered about a picture are votes, some of them wrong.
        right = accepted(example)[:1] if example.image else accepted(example)
        return 100.0 * (folded(prediction.text) in map(folded, right))


@register_metric("exact-match")
class ExactMatch(Metric):
    """The same words as a true answer, whatever their letter case and punctuation. Signs and decimal points count."""

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.SEVERAL if any(len(accepted(row)) > 1 for row in rows) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        given, *right = (words(INSIDE_A_WORD.sub("", text)) for text in (prediction.text, *accepted(example)))
        return 100.0 * (given in right)


@register_metric("exact-match-official")
class OfficialExactMatch(Metric):
    """The text benchmarks' own: lower-cased and without ASCII punctuation, so that 3.14 equals 314."""

    def score(self, example: Example, prediction: Prediction) -> float:
        texts = (prediction.text, *accepted(example))
        given, *right = (text.lower().translate(str.maketrans("", "", string.punctuation)).split() for text in texts)
        return 100.0 * (given in right)


@register_metric("nll")
class AnswerLoss(Metric):
    """The loss per token of the answer and its end token. It shows damage where accuracy is at chance anyway."""

    is_loss = True

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        """Documents, and places that no other metric takes."""
        are_places = all(row.box or row.heatmap for row in rows)
        return Fit.NONE if are_places or all(row.answer for row in rows) else Fit.ONLY

    def score(self, example: Example, prediction: Prediction) -> float:
        return prediction.loss

    def weight(self, example: Example, prediction: Prediction) -> float:
        return prediction.targets


@register_metric("cloze")
class Cloze(Metric):
    """The greedy continuation begins with a true answer, up to the end of a word or number."""

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        # Nothing ends a continuation, so it never equals the answer.
        return Fit.NEEDED if any(row.text for row in rows) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * any(begins_with(prediction.text, true) for true in accepted(example))
