"""Tool calls, by name and parsed arguments.

Those that follow the model's chat template arrive as lines of JSON. The common forms are read too, since a model may
stray from its template, or have been taught calls as plain text.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from statistics import fmean
from typing import Any

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.conversations import calls_of
from parsp_mm.data.metric import Fit

Call = tuple[str, Any]

NAMED_BY_TAG = re.compile(
    r"<function=([^>]+)>(.*?)</function>|<tool_call>\s*([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>", re.S
)
ARGUMENT = re.compile(
    r"<parameter=([^>]+)>(.*?)</parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S
)
ATTEMPT = re.compile(r"tool.?calls?\W|<function|\{\s*\"name\"", re.IGNORECASE)


@register_metric("tool-calls")
class ToolCalls(Metric):
    """A turn is right if it makes just the true calls, in any order. For a turn without calls, that is none."""

    version = 2

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.NEEDED if any(calls_of(turn) for row in rows for turn in row.messages[-1:]) else Fit.NONE

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * bool(self.details(example, prediction)["right"])

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        names = [tool.get("function", tool).get("name", "") for tool in example.tools]
        true = [(call["name"], call["arguments"]) for turn in example.messages[-1:] for call in calls_of(turn)]
        true = true or parse_calls(example.answer, names)
        made = parse_calls(prediction.text, [*names, *(name for name, _ in true)])
        is_malformed = not made and bool(
            ATTEMPT.search(prediction.text) and (true or not ATTEMPT.search(example.answer))
        )
        return {
            "is_call": bool(true),
            "right": not is_malformed and sorted(map(_comparable, made)) == sorted(map(_comparable, true)),
            "right_names": sorted(name for name, _ in made) == sorted(name for name, _ in true),
            "malformed": is_malformed,
        }

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        calls = [row["details"] for row in rows if row["details"]["is_call"]]
        return {
            "calls right": 100 * fmean(one["right"] for one in calls) if calls else None,
            "names right": 100 * fmean(one["right_names"] for one in calls) if calls else None,
            "malformed": 100 * fmean(row["details"]["malformed"] for row in rows),
        }


def parse_calls(text: str, names: Sequence[str]) -> list[Call]:
    if calls := _last_lines(text):
        return calls
    for found in NAMED_BY_TAG.finditer(text):
        pairs = ARGUMENT.findall(found[2] or found[4] or "")
        calls.append((found[1] or found[3], {a or c: _parsed((b or d).strip()) for a, b, c, d in pairs}))
    for before, value in () if calls else _objects(text):
        value = value.get("function", value) if isinstance(value.get("function"), dict) else value
        key = next((key for key in ("arguments", "parameters") if key in value), None)
        if key and isinstance(value.get("name"), str):
            calls.append((value["name"], _parsed(value[key])))
        elif named := [name for name in re.findall(r"[\w-]+", before) if name in names]:
            calls.append((named[-1], value))
    return calls or list(_as_in_python(text, names))


def _last_lines(text: str) -> list[Call]:
    """Calls that the chat template's own form was read for end the text, as a line of JSON each."""
    values = map(_parsed, reversed(text.strip().split("\n")))
    calls = takewhile(lambda one: isinstance(one, dict) and list(one) == ["name", "arguments"], values)
    return [(str(call["name"]), _parsed(call["arguments"])) for call in calls][::-1]


def _as_in_python(text: str, names: Sequence[str]) -> Iterator[Call]:
    for found in re.finditer(r"""(\w+)\((?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^()"'])*\)""", text):
        with suppress(SyntaxError, ValueError, RecursionError):
            if found[1] in names and isinstance(call := ast.parse(found[0], mode="eval").body, ast.Call):
                yield found[1], {one.arg: ast.literal_eval(one.value) for one in call.keywords}


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each outermost JSON object, with the text since the one before. A broken one ends the search."""
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            return
        yield text[position:start], value
        position = end


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _comparable(call: Call) -> str:
    # Tags do not say whether 1 is a number or text, so neither form is held to that.
    name, arguments = call
    plain = {key: _parsed(value) for key, value in arguments.items()} if isinstance(arguments, dict) else arguments
    return json.dumps([name, plain], sort_keys=True)
