"""Accuracy for answers that come with reasoning or decoration."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.metric import Fit

from .answer_kinds import repeat, some_answers
from .maths import Judge
from .words import accepted, begins_with

BOX = "\\boxed{"
CUE = re.compile(r"####|answer(?: is)?\s*:|answer is", re.IGNORECASE)
# LaTeX that changes how a value looks, and not what it is.
STYLED = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
SPACING = re.compile(r"(?<!\\)\\(?:[!,$]|left(?![a-z])|right(?![a-z]))|\\(?=%)|\{(,)\}")
MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)")
UNIT = re.compile(r"(?<=[\d}]) +[^\W\d]{2,}(?: [^\W\d]+)*$")
# Not a capital that begins a sentence, as "A" and "I" do.
LEADING_LETTER = re.compile(r"[\s*]*\(?([A-Z])(?:[).:,*]|[ \t]*(?:\n|$))")
LETTER_ALONE = re.compile(r"\s*\(?([A-Z])\)?[ \t]*(?:\n|$)")

_DIGITS = r"(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_PIECE = rf"(?:{_DIGITS}|\\(?:[dt]?frac|sqrt|pi)|[√π²³¼-¾⅐-⅞])"
_JOINT = r"(?:\}*(?:\{+-?| ?(?:[/^]|\\times|\\cdot) ?\{?-?|(?<=\}) ?[-+] ?| ?[-+] ?(?=\\)| (?=\d+/\d|\\[dt]?frac))?)"
NUMBER = re.compile(rf"-?{_DIGITS}")
# Two prices are no formula: it has no space inside its dollars, and no digit after them.
FORMULA = re.compile(r"\$\$?(?!\s)([^$\n]+)(?<!\s)\$\$?(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL)
QUANTITY = re.compile(rf"{FORMULA.pattern}|((?:(?<![\w)])-\$?)?{_PIECE}(?:{_JOINT}{_PIECE})*\}}*)", re.DOTALL)
# Dates and telephone numbers are not sums, and words are not products of their letters.
MATHS = re.compile(r"\\[a-z]|\^|^-?\d+ ?/ ?\d+$|^(?!.*[a-z]{2})(?=.*[a-z]).*[+=]", re.IGNORECASE)

# Beyond the true formula's length. A model that repeats itself would otherwise take all the time allowed, on every row.
SPARE_CHARACTERS = 120

_judge = Judge()


@register_metric("final-answer")
class FinalAnswer(Metric):
    """The true answer says what to look for: an option's letter, a number, a formula, or else its own words.

    They are looked for in the last `\\boxed{}`, or after the last "answer is" or "####". Without one, a number or
    formula is the text's last, and a letter or words must begin it. Formulas are compared by `math_verify`.
    """

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        answers = some_answers(rows)
        are_solutions = all(BOX in text or re.search(r"#### *\S+\s*$|^[A-Z]\n\s*\S", text) for text in answers)
        return Fit.FORM if are_solutions or _are_quantities(answers) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        given = prediction.text
        return 100.0 * any(
            given.strip() == true.strip() or _is_right(_plain(true), _plain(given)) for true in accepted(example)
        )


def _are_quantities(answers: Sequence[str]) -> bool:
    """Not codes, in which 007 is not 7, nor labels that are numbered from 0 or 1."""
    if not all(NUMBER.fullmatch(text) and not re.match(r"0\d", text) for text in answers):
        return False
    return not (repeat(answers) and set(answers) <= set(map(str, range(len(set(answers)) + 1))))


def _plain(text: str) -> str:
    return SPACING.sub(r"\1", STYLED.sub(r"\1", text.replace("\N{MINUS SIGN}", "-")))


def _boxed(text: str) -> str | None:
    _, box, rest = text.rpartition(BOX)
    depths = accumulate((sign == "{") - (sign == "}") for sign in rest)
    end = next((at for at, depth in enumerate(depths) if depth < 0), None)
    return rest[:end].strip() if box else None


def _conclusion(text: str) -> tuple[str, bool]:
    """What is boxed or follows the last cue, and whether there was either."""
    if (boxed := _boxed(text)) is not None:
        return boxed, True
    parts = CUE.split(text)
    return parts[-1].strip(), len(parts) > 1


def _is_right(solution: str, text: str) -> bool:
    true, is_cued = _conclusion(solution)
    true = true.removesuffix(".") if is_cued else true
    # An explanation may follow the letter.
    if letter := LETTER_ALONE.match(true) or LETTER_ALONE.match(solution):
        return _letter(text) == letter[1]
    formula = FORMULA.fullmatch(true)
    true = _inside(formula) if formula else true
    true = UNIT.sub("", true) if BOX in solution else true
    if QUANTITY.fullmatch(true) and true.count("/") < 2:
        return _are_equal(true, UNIT.sub("", _value(text, QUANTITY)))
    is_boxed_value = BOX in solution and not re.search(r"[^\W\d]{2}", true)
    if formula or is_boxed_value or MATHS.search(true):
        return _are_equal(true, _value(text, FORMULA) or _conclusion(text)[0].partition("\n")[0].removesuffix("."))
    given = _conclusion(text)[0]
    return begins_with(given, true) or begins_with(given.lstrip("*\"' "), true)


def _letter(text: str) -> str | None:
    after = _conclusion(text)[0]
    found = LEADING_LETTER.match(after) or LEADING_LETTER.match(text) or re.search(r"\(([A-Z])\)", after)
    return found[1] if found else None


def _inside(found: re.Match[str]) -> str:
    return next(filter(None, found.groups())).replace("$", "").strip()


def _value(text: str, pattern: re.Pattern[str]) -> str:
    after, is_cued = _conclusion(text)
    if BOX in text:
        return after
    values = [_inside(found) for found in pattern.finditer(after)]
    return values[0 if is_cued else -1] if values else ""


@lru_cache(maxsize=4096)
def _are_equal(true: str, given: str) -> bool:
    numbers = {text: Decimal(text.replace(",", "")) for text in (true, given) if NUMBER.fullmatch(text)}
    if true in numbers and given in numbers:
        return numbers[true] == numbers[given]
    # In LaTeX, 1e5 would be a product with Euler's number.
    written = (
        f"{numbers[text]:f}" if text in numbers else MIXED_NUMBER.sub(r"\\frac{\1}{\2}", text) for text in (true, given)
    )
    return 0 < len(given) <= len(true) + SPARE_CHARACTERS and (true == given or _judge.are_equal(*written))
