"""Metrics for long answers: summaries, simplifications and code. Each runs from 0 to 100."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

import regex

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.metric import Fit

from .answer_kinds import are_prose
from .words import accepted, plain_words, spaced, words

LONGEST_GRAM = 4
Grams = Counter[tuple[str, ...]]


@register_metric("rouge-l")
class RougeL(Metric):
    """The F-measure of the longest common subsequence of lower-cased words, in any script and without stemming.

    Signs, symbols and emoji count only where the words are all the same, so English scores are those of `rouge_score`
    but for answers that it would wrongly call perfect.
    """

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.PROSE if are_prose(rows) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        return max(_rouge_l(true, prediction.text) for true in accepted(example))


def _rouge_l(true: str, given: str) -> float:
    from rapidfuzz.distance import LCSseq

    first, second = plain_words(true), plain_words(given)
    if first == second:
        first, second = words(true), words(given)
    return 200 * LCSseq.similarity(first, second) / (len(first) + len(second) or 1)


@register_metric("rouge-l-stemmed")
class StemmedRougeL(Metric):
    """The text benchmarks' own, by `rouge_score`. It sees only ASCII letters and digits."""

    def score(self, example: Example, prediction: Prediction) -> float:
        from rouge_score.rouge_scorer import RougeScorer

        scores = RougeScorer(["rougeL"], use_stemmer=True).score_multi(accepted(example), prediction.text)
        return 100 * float(scores["rougeL"].fmeasure)


@register_metric("bleu")
class Bleu(Metric):
    """Each row's smoothed BLEU-4, by `sacrebleu`. That of the whole set, which papers give, is a further figure."""

    version = 2

    def score(self, example: Example, prediction: Prediction) -> float:
        from sacrebleu import sentence_bleu

        # Its logarithms leave a perfect answer a hair from 100.
        return round(sentence_bleu(spaced(prediction.text), list(map(spaced, accepted(example)))).score, 10)

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        from sacrebleu import corpus_bleu

        references: Any = list(zip_longest(*(map(spaced, [row["answer"], *row.get("answers", ())]) for row in rows)))
        return {"corpus BLEU": corpus_bleu([spaced(row["prediction"]) for row in rows], references).score}


@register_metric("edit-similarity")
class EditSimilarity(Metric):
    """By insertions and deletions of characters, after the placeholders of tokenised code are filled in."""

    def score(self, example: Example, prediction: Prediction) -> float:
        from rapidfuzz import fuzz

        return fuzz.ratio(_plain_code(example.answer), _plain_code(prediction.text))


def _plain_code(text: str) -> str:
    return regex.sub(r"<(?:STR|NUM|CHAR)_LIT(?::(.*?))?>", r"\1", text.replace("<NUM_LIT>", "0")).strip()


@register_metric("sari")
class Sari(Metric):
    """How well the n-grams of the prompt were kept, deleted and added to (Xu et al. 2016), with 0/0 counted as 1."""

    version = 2

    def score(self, example: Example, prediction: Prediction) -> float:
        source, given, *references = (
            regex.findall(r"\d+(?:[.,]\d+)+|\w+(?:['-]\w+)*|\S", spaced(text).lower())
            for text in (example.prompt, prediction.text, *(example.answers or [example.answer]))
        )
        parts = [
            _operations(
                count_grams([source] * len(references), n),
                count_grams([given] * len(references), n),
                count_grams(references, n),
            )
            for n in range(1, LONGEST_GRAM + 1)
        ]
        return 100 * fmean(value for part in parts for value in part)


def count_grams(texts: Sequence[list[str]], length: int) -> Grams:
    return Counter(tuple(text[at : at + length]) for text in texts for at in range(len(text) - length + 1))


def _operations(source: Grams, given: Grams, wanted: Grams) -> tuple[float, float, float]:
    kept, deleted = source & given, source - given
    keep_recall = _share((kept & wanted).total(), (source & wanted).total())
    added, to_add = given.keys() - source.keys(), wanted.keys() - source.keys()
    add_precision, add_recall = (_share(len(added & to_add), len(whole)) for whole in (added, to_add))
    return (
        _f1(_precision(kept & wanted, kept), keep_recall),
        _precision(deleted - wanted, deleted),
        _f1(add_precision, add_recall),
    )


def _precision(right: Grams, done: Grams) -> float:
    return _share(sum(right[gram] / count for gram, count in done.items()), len(done))


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
