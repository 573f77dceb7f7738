"""VQA's soft accuracy, and what tells a lost answer format from lost knowledge."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.metric import Fit

from .words import folded, words

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = {"none": "0"} | {
    word: str(value)
    for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
ARTICLES = ("a", "an", "the")
# The official table, by ending. Its entries for "I" and for "let's" and "she's" never change a lower-case answer.
CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
}
TWICE_CONTRACTED = {
    "n't": "could had might should would",
    "'d": "he it she somebody someone something there they we who you",
}
SPELLINGS = {"yes": ("yes", "Yes"), "no": ("no", "No")}
# Beyond the longest human answer.
SPARE_WORDS = 2
FEWEST_VOTES = 4


def _contractions() -> dict[str, str]:
    once = [stem + ending for ending, stems in CONTRACTED.items() for stem in stems.split()]
    twice = [f"{stem}{ending}'ve" for ending, stems in TWICE_CONTRACTED.items() for stem in stems.split()]
    others = ["ma'am", "o'clock", "'twas", "y'all", "y'all'll", "y'all'd've", "'ow's'at"]
    # Each is recognised with one apostrophe missing.
    table = {
        word[: found.start()] + word[found.end() :]: word
        for word in (*once, *twice, *others)
        for found in re.finditer("'", word)
    }
    # The official table has this one the wrong way round.
    del table["somebodyd"]
    return table | {"somebody'd": "somebodyd"}


CONTRACTIONS = _contractions()


def trimmed(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def normalised(answer: str) -> str:
    text = cleaned = trimmed(answer)
    has_thousands = re.search(r"\d,\d", text)
    for mark in PUNCTUATION:
        cleaned = cleaned.replace(mark, "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " ")
    found = (NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", cleaned).lower().split())
    return " ".join(CONTRACTIONS.get(word, word) for word in found if word not in ARTICLES)


def _told_apart(answer: str) -> str:
    """The official form, which makes one answer of -5 and 5, of C and C++, and of the option A and nothing."""
    signs = "".join(sorted(re.findall(r"(?<![\w-])-(?=\.?\d)|[+<=>]", plain := folded(answer))))
    return signs + (normalised(plain) or " ".join(words(plain)))


def soft_accuracy(answer: str, human: Sequence[str]) -> float:
    """Each person is left out in turn. With too few of them for that, any match is a hit."""
    if len(human) < FEWEST_VOTES:
        return float(answer in human)
    matches = human.count(answer)
    return fmean(min(1.0, (matches - (left_out == answer)) / 3) for left_out in human)


def answer_type(example: Example) -> str:
    usual = normalised(example.answer)
    return example.answer_type or ("yes/no" if usual in SPELLINGS else "number" if usual.isdigit() else "other")


def is_in_form(example: Example, text: str) -> bool:
    """Whether it is the kind of answer that the question takes, right or wrong."""
    answer, human = normalised(text), [normalised(one) for one in example.answers or [example.answer]]
    if answer in human:
        return True
    if answer_type(example) == "yes/no":
        return answer in SPELLINGS
    if not answer or len(answer.split()) > max(len(one.split()) for one in human) + SPARE_WORDS:
        return False
    digits = max(sum(map(str.isdigit, one)) for one in human)
    if sum(map(str.isdigit, answer)) > digits + 1:
        return False
    if any(character.isalpha() for character in answer):
        return answer_type(example) != "number" or any(not one.isdigit() for one in human)
    return digits > 0


@register_metric("vqa")
class Vqa(Metric):
    """Soft accuracy against a row's human answers, always normalised. A number keeps its sign."""

    request = "short-answer"
    version = 2
    normalised = staticmethod(_told_apart)

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        if not all(row.image and row.answers for row in rows):
            return Fit.NONE
        # A long list in which nobody agrees is of accepted answers, none of which would get a full score.
        are_votes = any(len(set(row.answers)) < len(row.answers) for row in rows)
        return Fit.VOTES if are_votes or all(len(row.answers) < FEWEST_VOTES for row in rows) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        human = example.answers or [example.answer]
        return 100 * soft_accuracy(self.normalised(prediction.text), list(map(self.normalised, human)))

    def alternatives(self, example: Example) -> Sequence[str]:
        return [one for some in SPELLINGS.values() for one in some] if answer_type(example) == "yes/no" else []

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        found: dict[str, Any] = {"type": answer_type(example), "in_form": is_in_form(example, prediction.text)}
        if chances := prediction.log_probabilities:
            ranked = max(SPELLINGS, key=lambda word: np.logaddexp.reduce([chances[one] for one in SPELLINGS[word]]))
            found |= {"ranked": ranked, "ranked_score": self.score(example, Prediction(text=ranked))}
        return found

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        types = sorted({row["details"]["type"] for row in rows}, reverse=True)
        ranked = [row["details"]["ranked_score"] for row in rows if "ranked" in row["details"]]
        return {
            **{name: fmean(row["score"] for row in rows if row["details"]["type"] == name) for name in types},
            "wrong form (%)": 100 * fmean(not row["details"]["in_form"] for row in rows),
            "yes/no by ranking": fmean(ranked) if ranked else None,
        }


class BenchmarkVqa(Vqa):
    """By the official normalisation alone."""

    version = 1
    normalised = staticmethod(normalised)


@register_metric("vqa-official")
class OfficialVqa(BenchmarkVqa):
    """The official scorer's own: signs are dropped, and where all the people agree, nothing is normalised."""

    def score(self, example: Example, prediction: Prediction) -> float:
        human = [trimmed(one) for one in example.answers or [example.answer]]
        if len(set(human)) > 1:
            return super().score(example, prediction)
        return 100 * soft_accuracy(trimmed(prediction.text), human)
