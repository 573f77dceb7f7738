"""CIDEr-D (Vedantam et al. 2015). Its usual library is unkept, and brings 100 MB of Java."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from parsp_mm import Example, Metric, Prediction, register_metric

from .generation import count_grams
from .words import plain_words

LENGTHS = range(1, 5)
LENGTH_SPREAD = 6.0
Gram = tuple[str, ...]


def _references(example: Example) -> list[list[str]]:
    return list(map(plain_words, example.answers or [example.answer]))


@register_metric("cider")
class Cider(Metric):
    """CIDEr-D times 100, so it can exceed 100. BLEU-1 to 4 of the whole set are further figures."""

    version = 2

    def prepare(self, examples: Sequence[Example]) -> None:
        self._rows = len(examples)
        self._rows_with = Counter(
            gram for example in examples for length in LENGTHS for gram in count_grams(_references(example), length)
        )

    def score(self, example: Example, prediction: Prediction) -> float:
        given = plain_words(prediction.text)
        return 1000 * fmean(self._likeness(given, true, length) for true in _references(example) for length in LENGTHS)

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        from sacrebleu import BLEU

        given = [" ".join(plain_words(row["prediction"])) for row in rows]
        accepted = ([" ".join(plain_words(one)) for one in row.get("answers") or [row["answer"]]] for row in rows)
        references: Any = list(zip_longest(*accepted))
        return {
            f"BLEU-{length}": BLEU(max_ngram_order=length).corpus_score(given, references).score for length in LENGTHS
        }

    def _likeness(self, given: list[str], true: list[str], length: int) -> float:
        first, second = (self._weighted(count_grams([words], length)) for words in (given, true))
        shared = sum(min(weight, second[gram]) * second[gram] for gram, weight in first.items() if gram in second)
        norms = math.hypot(*first.values()) * math.hypot(*second.values())
        return shared / norms * math.exp(-((len(given) - len(true)) ** 2) / (2 * LENGTH_SPREAD**2)) if norms else 0.0

    def _weighted(self, grams: Counter[Gram]) -> dict[Gram, float]:
        return {gram: count * math.log(self._rows / max(1, self._rows_with[gram])) for gram, count in grams.items()}
