"""Error rates of a transcript, over the whole task. Letter case and punctuation do not count."""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean

import regex

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.metric import Fit
from parsp_mm.errors import require

from .answer_kinds import length, repeat, some_answers
from .words import UNSPACED, spaced

# Neither an apostrophe nor a number's sign.
PUNCTUATION = regex.compile(r"(?!'|(?<![\w-])-\d)\p{P}")
WORDS_OF_A_TRANSCRIPT = 2


def spoken_words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return [word for quoted in PUNCTUATION.sub(" ", plain).split() if (word := quoted.strip("'"))]


def _are_transcripts(rows: Sequence[Example]) -> bool:
    """Each clip has its own words, and all are asked the same."""
    if not all(any(kind == "audio" for kind, _ in row.files) for row in rows):
        return False
    answers = some_answers(rows)
    is_long = fmean(map(length, answers)) > WORDS_OF_A_TRANSCRIPT
    return is_long and not repeat(answers) and repeat([row.prompt for row in rows])


def _are_unspaced(rows: Sequence[Example]) -> bool:
    return fmean(bool(UNSPACED.search(text)) for text in some_answers(rows)) > 0.5


class _ErrorRate(Metric):
    is_error = True
    version = 2

    @abstractmethod
    def units(self, text: str) -> Sequence[str]: ...

    def check(self, example: Example) -> None:
        require(bool(self.units(example.answer)), "the answer has no words")

    def score(self, example: Example, prediction: Prediction) -> float:
        from rapidfuzz.distance import Levenshtein

        true = self.units(example.answer)
        return 100 * Levenshtein.distance(true, self.units(prediction.text)) / len(true)

    def weight(self, example: Example, prediction: Prediction) -> float:
        return len(self.units(example.answer))


@register_metric("wer")
class WordErrorRate(_ErrorRate):
    """Over the whole task, without letter case and punctuation. Lower is better."""

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.SPEECH if _are_transcripts(rows) and not _are_unspaced(rows) else Fit.NONE

    def units(self, text: str) -> Sequence[str]:
        return spoken_words(spaced(text))


@register_metric("cer")
class CharacterErrorRate(_ErrorRate):
    """As `wer`, by characters."""

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.SPEECH if _are_transcripts(rows) and _are_unspaced(rows) else Fit.NONE

    def units(self, text: str) -> Sequence[str]:
        return " ".join(spoken_words(text))
