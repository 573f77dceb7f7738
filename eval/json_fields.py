"""Answers that are JSON, scored field by field."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.examples import composed
from parsp_mm.data.metric import Fit
from parsp_mm.errors import require

from .answer_kinds import some_answers
from .words import accepted, folded

Path = tuple[str | int, ...]
Fields = dict[Path, tuple[type, Any]]
"""Each value with its type, since Python takes `true` for 1."""

FIELDS_REPORTED = 12
DEEPEST = 100
ONLY_JSON = re.compile(r"\s*(?:```\w*\s*)?[{\[].*[}\]]\s*(?:```\s*)?", re.DOTALL)


@register_metric("json")
class JsonFields(Metric):
    """The share of fields that are right, at any depth, among those of either answer.

    The order of keys, the letter case of values and text around the JSON do not count. Types and a list's order do.
    """

    # For indentation and a code fence.
    spare_tokens = 32

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.FORM if all(map(ONLY_JSON.fullmatch, some_answers(rows))) else Fit.NONE

    def check(self, example: Example) -> None:
        for true in accepted(example):
            require(bool(fields_in(true)), f"the answer {true[:40]!r} is not a JSON object or list")

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100 * _share(_verdicts(example, prediction))

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        by_name: dict[str, bool] = {}
        for path, is_right in _verdicts(example, prediction).items():
            name = ".".join(step for step in path if isinstance(step, str))
            by_name[name] = by_name.get(name, True) and is_right
        by_name.pop("", None)
        return {"readable": bool(fields_in(prediction.text)), "fields": by_name}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        verdicts = defaultdict(list)
        for row in rows:
            for name, is_right in row["details"]["fields"].items():
                verdicts[name].append(is_right)
        commonest = sorted(verdicts, key=lambda name: -len(verdicts[name]))[:FIELDS_REPORTED]
        return {
            "all fields right (%)": 100 * fmean(row["score"] == 100 for row in rows),
            "unreadable (%)": 100 * fmean(not row["details"]["readable"] for row in rows),
            **{f"field {name} (%)": 100 * fmean(verdicts[name]) for name in commonest},
        }


def _verdicts(example: Example, prediction: Prediction) -> dict[Path, bool]:
    """Against the accepted answer that it is nearest to."""
    given = fields_in(prediction.text)
    each = (
        {path: true.get(path) == given.get(path) for path in true | given} for true in map(fields_in, accepted(example))
    )
    return max(each, key=_share)


def _share(verdicts: Mapping[Path, bool]) -> float:
    return fmean(verdicts.values()) if verdicts else 0.0


def fields_in(text: str) -> Fields:
    """From the first opening bracket to the last closing one; none if that is not JSON. It is never mended."""
    opening, end = re.search(r"[{\[]", text), max(map(text.rfind, "}]")) + 1
    try:
        source = text[opening.start() : end] if opening else ""
        return _leaves(json.loads(source, strict=False, parse_int=Decimal, parse_float=Decimal, parse_constant=str))
    except (ValueError, ArithmeticError, RecursionError):
        return {}


def _leaves(value: Any, path: Path = ()) -> Fields:
    if len(path) > DEEPEST:
        raise RecursionError
    if not (value and isinstance(value, dict | list)):
        return {path: (type(value), folded(value) if isinstance(value, str) else value)}
    inner: Any = zip(map(composed, value), value.values(), strict=True) if isinstance(value, dict) else enumerate(value)
    return {place: leaf for step, one in inner for place, leaf in _leaves(one, (*path, step)).items()}
