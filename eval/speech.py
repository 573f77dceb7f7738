"""Error rates of a transcript, over the whole task. Letter case and punctuation do not count."""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.errors import require


def spoken_words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    spaced = "".join(" " if unicodedata.category(sign)[0] == "P" and sign != "'" else sign for sign in plain)
    return [word for quoted in spaced.split() if (word := quoted.strip("'"))]


class _ErrorRate(Metric):
    is_error = True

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

    def units(self, text: str) -> Sequence[str]:
        return spoken_words(text)


@register_metric("cer")
class CharacterErrorRate(_ErrorRate):
    """As `wer`, by characters."""

    def units(self, text: str) -> Sequence[str]:
        return " ".join(spoken_words(text))
