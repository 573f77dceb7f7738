"""Accuracy for answers that come with reasoning or decoration."""

import re
from decimal import Decimal

from parsp_mm import Example, Metric, Prediction, register_metric

CUE = re.compile(r"####|\\boxed\{|answer(?: is)?\s*:|answer is", re.IGNORECASE)
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|\.[0-9]+)")
# Not a capital that begins a sentence, as "A" and "I" do.
LEADING_LETTER = re.compile(r"[\s*]*\(?([A-Z])(?:[).:,*]|[ \t]*(?:\n|$))")


def _conclusion(text: str) -> tuple[str, bool]:
    """What follows the last cue, and whether there was one."""
    parts = CUE.split(text)
    return parts[-1], len(parts) > 1


def _letter(text: str) -> str | None:
    after = _conclusion(text)[0]
    found = LEADING_LETTER.match(after) or LEADING_LETTER.match(text) or re.search(r"\(([A-Z])\)", after)
    return found[1] if found else None


def _number(text: str) -> Decimal | None:
    after, is_cued = _conclusion(text)
    found = NUMBER.findall(after)
    return Decimal(found[0 if is_cued else -1].replace(",", "")) if found else None


@register_metric("final-answer")
class FinalAnswer(Metric):
    """The true answer says what to look for: an option's letter, a number, or else its own words.

    They are looked for after the last "answer is" or "####". Without one, a number is the text's last, and a letter or
    words must begin it.
    """

    def score(self, example: Example, prediction: Prediction) -> float:
        true = _conclusion(example.answer)[0].strip() if "####" in example.answer else example.answer.strip()
        if letter := re.match(r"\(?([A-Z])\)?[ \t]*(?:\n|$)", true):
            return 100.0 * (_letter(prediction.text) == letter[1])
        if NUMBER.fullmatch(true):
            return 100.0 * (_number(prediction.text) == _number(true))
        given = _conclusion(prediction.text)[0].strip().lstrip("*\"' ")
        return 100.0 * bool(re.match(rf"{re.escape(true)}(?!\w)", given, re.IGNORECASE))
