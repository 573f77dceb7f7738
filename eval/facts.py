"""Whether a model knows a fact, in whatever words. For an edited fact, the row's `rejected` is the old answer."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import regex

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.errors import ParspError, require

from .words import accepted, folded, place_of, words

# Room for a sentence or two around the fact.
SPARE_TOKENS = 48
ARTICLES = ("a", "an", "the")
PATTERN_SECONDS = 2
NUMBER_NAMES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
DIGITS = {name: str(number) for number, name in enumerate(NUMBER_NAMES.split())}


def _terms(text: str) -> list[str]:
    return [DIGITS.get(word, word) for word in words(text)]


def _span(fact: str, among: list[str]) -> tuple[int, int] | None:
    """Its start, and less its length, so that the lesser span is the earlier, or else the longer."""
    wanted = _terms(fact)
    # Not the A of "A major".
    wanted = wanted[1:] if wanted[1:] and wanted[0] in ARTICLES and not fact.startswith("A ") else wanted
    start = place_of(wanted, among)
    return None if start is None else (start, -len(wanted))


def _first_named(example: Example, prediction: Prediction) -> str | None:
    among = _terms(prediction.text)
    facts = [*((text, "answer") for text in accepted(example)), (example.rejected, "rejected")]
    found = [(span, kind) for text, kind in facts if (span := _span(text, among))]
    return min(found)[1] if found else None


@register_metric("fact")
class Fact(Metric):
    """A free answer holds a true one in whole words, and before the row's `rejected` answer if it has one.

    Letter case, punctuation and a leading article do not count, and English numbers up to twenty equal their digits.
    """

    finds_facts = True
    spare_tokens = SPARE_TOKENS

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (_first_named(example, prediction) == "answer")

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        return {"gives_rejected": _first_named(example, prediction) == "rejected"} if example.rejected else {}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        given = [row["details"]["gives_rejected"] for row in rows if "details" in row]
        return {"rejected answer given (%)": 100 * fmean(given)} if given else {}


@register_metric("likelier")
class Likelier(Metric):
    """The model is likelier to begin with the true answer than with the row's `rejected` one, over all their tokens."""

    def check(self, example: Example) -> None:
        require(bool(example.rejected), "likelier needs a `rejected` answer, such as the fact before its edit")
        require(folded(example.rejected) != folded(example.answer), "the rejected answer is the true one")

    def alternatives(self, example: Example) -> Sequence[str]:
        self.check(example)
        return example.answer, example.rejected

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (self._lead(example, prediction) > 0)

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        return {"lead": self._lead(example, prediction)}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        return {"mean lead (nats)": fmean(row["details"]["lead"] for row in rows)}

    def _lead(self, example: Example, prediction: Prediction) -> float:
        true, rejected = (prediction.log_probabilities[text] for text in self.alternatives(example))
        return true - rejected


@register_metric("pattern")
class Pattern(Metric):
    """The row's answer is a regular expression, which a free answer must hold, whatever its letter case."""

    spare_tokens = SPARE_TOKENS

    def check(self, example: Example) -> None:
        for pattern in accepted(example):
            try:
                regex.compile(pattern)
            except (regex.error, RecursionError) as error:
                raise ParspError(f"the answer {pattern[:40]!r} is not a regular expression: {error}") from None

    def score(self, example: Example, prediction: Prediction) -> float:
        text, flags = prediction.text.strip(), regex.IGNORECASE | regex.DOTALL
        try:
            return 100.0 * any(regex.search(one, text, flags, timeout=PATTERN_SECONDS) for one in accepted(example))
        except TimeoutError:
            return 0.0
