"""Read tool calls as a chat template writes them, which trial calls show."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from parsp_mm.data.conversations import Turn
from parsp_mm.model.literals import Literals
from parsp_mm.model.templates import Tools, calling

NAME, KEY, VALUE = "PARSPNAME", "PARSPKEY", "PARSPVALUE"
WORD = r"[\w.\-]+"
LAST_TAG, FIRST_TAG = re.compile(r"<[^<]*$"), re.compile(r"\s*<[^<>]*>")
BRACKET = re.compile(r"""[{(]\s*["']?$""")
Calls = list[tuple[str, dict[str, Any]]]


class CallForm:
    """After a function's name come either its arguments in brackets, or a pair of tags for each."""

    def __init__(self, written: Callable[[Turn], str]) -> None:
        """`written` gives a turn as the model writes it, without any reasoning or stop token."""
        text = written(calling(NAME, **{KEY: VALUE}))
        before, _, rest = text.partition(KEY)
        before_name, _, self._after_name = before.rpartition(NAME)
        self._between, _, self._after_value = rest.partition(VALUE)
        self._start = text.partition(NAME)[0].strip()
        self._before_name = before_name
        self._before_number = written(calling(NAME, **{KEY: 7319})).partition(KEY)[2].partition("7319")[0]
        quote = "".join(re.findall(r"<[^<>]*>$", self._between)) if BRACKET.search(self._after_name) else ""
        escapes = "\\\\" in written(calling(NAME, **{KEY: "\\"}))
        self._literals = Literals(quote, escapes=escapes)

    def read(self, reply: str, tools: Tools) -> Turn | None:
        """None if it has no call, or one that is broken."""
        if not (self._start and (start := re.search(_loosely(self._start), reply))):
            return None
        with suppress(ValueError, IndexError, RecursionError):
            section, text = reply[start.start() :], reply[: start.start()]
            calls, rest = (
                self._in_brackets(section) if BRACKET.search(self._after_name) else self._in_tags(section, tools)
            )
            made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
            return {"content": (text + rest).strip(), "tool_calls": made} if made else None
        return None

    def _in_brackets(self, text: str) -> tuple[Calls, str]:
        bracket = BRACKET.findall(self._after_name)[0]
        name = re.compile(
            rf"(?<![\w.\-])({WORD}){_loosely(self._after_name.removesuffix(bracket))}(?={re.escape(bracket[0])})"
        )
        prefix, calls, at = "".join(re.findall(rf"{WORD}$", self._before_name)), [], 0
        while found := name.search(text, at):
            arguments, at = self._literals.read(text, found.end(), is_call=True)
            calls.append((found[1].removeprefix(prefix), arguments))
        ending = re.split(r"[})]", self._after_value, maxsplit=1)[-1]
        return calls, text[at:].removeprefix(ending) if text.startswith(ending, at) else ""

    def _in_tags(self, text: str, tools: Tools) -> tuple[Calls, str]:
        opening, key = (LAST_TAG.findall(one)[0] for one in (self._before_name, self._after_name))
        closing, end, *_ = FIRST_TAG.findall(self._after_value)
        between = "|".join(map(_exactly, (self._between, self._before_number)))
        argument = rf"{re.escape(key)}([^<>]+?)(?:{between})(?:<!\[CDATA\[(.*?)\]\]>|(.*?)){_exactly(closing)}"
        parts = re.compile(rf"{argument}|{re.escape(opening)}({WORD})|{re.escape(end.strip())}", re.DOTALL)
        calls: Calls = []
        ended = 0
        for found in parts.finditer(text):
            if found[4]:
                calls.append((found[4], {}))
            elif found[1]:
                name, arguments = calls[-1]
                value = found[2] or found[3] or ""
                arguments[found[1]] = value if (name, found[1]) in set(_texts(tools)) else self._literals.or_text(value)
            else:
                ended += 1
        return calls if ended == len(calls) else [], ""


def parsed_by(tokenizer: Any, written: str, prompt: str, tools: Tools) -> Turn | None:
    """With transformers, for a checkpoint that says how its answers are to be parsed."""
    with suppress(Exception):  # Its parsers share no kind of error.
        turn = tokenizer.parse_response(written, prefix=prompt, tools=json.loads(json.dumps(tools)) or None)
        calls = [{"function": dict(call["function"])} for call in turn["tool_calls"]]
        return {"content": (turn.get("content") or "").strip(), "tool_calls": calls} if calls else None
    return None


def _texts(tools: Tools) -> Iterator[tuple[str, str]]:
    """The arguments that are text, which tags do not tell from a number."""
    for tool in tools:
        function = tool.get("function", tool)
        for key, schema in ((function.get("parameters") or {}).get("properties") or {}).items():
            if isinstance(schema, Mapping) and schema.get("type") == "string":
                yield function.get("name", ""), key


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))


def _exactly(text: str) -> str:
    """Other spaces may belong to the value."""
    return r"\n?".join(map(re.escape, text.split("\n")))
