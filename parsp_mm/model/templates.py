"""Write a conversation in a model's chat template, and find the assistant's tokens in it.

No template is known by name. Each turn's text gets a mark at its end, and where the marks come out shows what the
template did with it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.conversations import Turn, is_trained, preceded, text_of
from parsp_mm.errors import ParspError, first_line, require

Tokens = tuple[int, ...]
Tools = Sequence[Mapping[str, Any]]

MARKS = re.compile(r"PARSP(\d+)([TC])MARK")
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
ANSWER, REASONING = "PARSPANSWER", "PARSPREASONING"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For a template that has no field for it.
INLINE_REASONING = "<think>\n{}\n</think>\n\n"
REMEDY = "Set chat_template to a file with one that does."
ASKED: Turn = {"role": "user", "content": "?"}
ANSWERED: Turn = {"role": "assistant", "content": ANSWER}


def read_template(path: str | Path | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ParspError(f"chat_template must name a template's file: {first_line(error)[:200]}") from error


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, source: Any, options: Mapping[str, Any], day: str, stops: Sequence[int], *, in_parts: bool
    ) -> None:
        """`in_parts`: every content goes in as a list of parts, as a processor's template expects."""
        self._tokenizer, self._options, self._in_parts, self._stops = tokenizer, options, in_parts, stops
        self._source = source and TODAY.sub(
            lambda found: json.dumps(date.fromisoformat(day).strftime(found[2])), source
        )
        self._said: set[str] = set()
        self._in_parts = in_parts or not self._writes(ANSWER, ASKED, ANSWERED)

    def render(self, turns: Sequence[Turn], tools: Tools = (), *, asking: bool = False) -> str:
        return self._apply(self._fitted(turns), tools, asking)

    def locate(
        self, turns: Sequence[Turn], tools: Tools, tokenise: Callable[[str], Tokens]
    ) -> tuple[Tokens, list[tuple[range, float]]]:
        """The conversation's tokens, and those of each trained turn with its weight."""
        thoughts = [turn.get("reasoning_content", "").strip() for turn in turns if is_trained(turn)]
        turns = self._fitted(turns)
        marked = [_marked(turn, at) for at, turn in enumerate(turns)]
        text, with_marks = self._apply(turns, tools), self._apply(marked, tools)
        require(MARKS.sub("", with_marks) == text, "the chat template alters the turns' text, so they cannot be found")
        self._require_all_written(turns, tools, text, with_marks)
        if any(thought not in text for thought in thoughts):
            self._say("The chat template drops the reasoning of some turns, so only their answers are trained.")
        tokens, spans, floor = tokenise(text), [], 0
        # Backwards, so that the first mention of a tool's name counts.
        ends = {found[0]: found.end() for found in reversed(list(MARKS.finditer(with_marks)))}

        def reached(prefix: str) -> int:
            return _shared_length(tokenise(MARKS.sub("", prefix)), tokens)

        for at, turn in enumerate(turns):
            if not is_trained(turn):
                continue
            asked = self._apply(marked[:at], tools, True)
            # The history may be written differently once this turn is in it, so count from its last mark.
            last = next((found for found in reversed(list(MARKS.finditer(asked))) if found[0] in ends), None)
            start = max(floor, reached(with_marks[: ends[last[0]]] + asked[last.end() :] if last else asked))
            body = reached(with_marks[: max(ends.get(_mark(at, kind), 0) for kind in "TC")])
            end = next((index for index in range(max(start, body), len(tokens)) if tokens[index] in self.closers), None)
            if end is None:
                # Some templates end a turn only by beginning the next.
                require(at == len(turns) - 1, f"the chat template does not end the assistant's turn. {REMEDY}")
                end, tokens = len(tokens), (*tokens, self.end_token)
            # A tag may close the answer, and the end of the turn follow it.
            if tokens[end] not in self._stops and set(tokens[end + 1 : end + 2]) & set(self._stops):
                end += 1
            require(start > 0, "a conversation cannot begin with the assistant under this chat template")
            spans.append((range(start, floor := end + 1), float(turn.get("weight", 1))))
        return tokens, spans

    def reply_in(self, generated: str) -> str:
        """Without the reasoning, or whatever else the template puts before an answer."""
        return generated.rpartition(self._before_answer)[2] if self._before_answer else generated

    @cached_property
    def end_token(self) -> int:
        """What closes an answer, which need not be the tokenizer's end of text."""
        return int((self._closing([ASKED, ANSWERED])[:1] or self._ends_inner_turn or [self._eos])[0])

    @cached_property
    def closers(self) -> list[int]:
        """Also what closes an earlier turn, and a tool call."""
        call = {"id": "123456789", "type": "function", "function": {"name": ANSWER, "arguments": {"a": 1}}}
        calling = self._closing([ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}])
        usual = [self.end_token, *self._ends_inner_turn]
        if not set(calling) & set(usual):
            result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": REASONING}
            answered = self._closing([ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
            # Where the last token of a call is only its own bracket, the result's heading ends the turn.
            is_bracket = bool(calling) and self._tokenizer.decode(calling[-1:]).startswith("</")
            usual += answered[len(calling) :][:1] if is_bracket else calling[-1:]
        return list(dict.fromkeys(usual))

    @cached_property
    def _ends_inner_turn(self) -> list[int]:
        return self._closing([ASKED, ANSWERED, {"role": "user", "content": REASONING}])[:1]

    @property
    def _eos(self) -> int:
        require(self._tokenizer.eos_token_id is not None, "neither the chat template nor the tokenizer ends an answer")
        return int(self._tokenizer.eos_token_id)

    def _closing(self, turns: list[Turn]) -> list[int]:
        """The added tokens that follow the answer."""
        with suppress(ParspError):
            _, found, after = self._apply(turns).partition(ANSWER)
            tokens = self._tokenizer(after.partition(REASONING)[0] if found else "", add_special_tokens=False)
            added = self._tokenizer.added_tokens_decoder
            return [token for token in tokens["input_ids"] if token in added and str(added[token]).strip()]
        return []

    @cached_property
    def _reasoning_key(self) -> str | None:
        return next(
            (key for key in REASONING_KEYS if self._writes(REASONING, ASKED, ANSWERED | {key: REASONING})), None
        )

    @cached_property
    def _before_answer(self) -> str:
        if self._reasoning_key is None:
            return INLINE_REASONING.partition("{}")[2].strip()
        text = self._apply([ASKED, ANSWERED | {self._reasoning_key: REASONING}])
        return text.partition(REASONING)[2].partition(ANSWER)[0].strip()

    @cached_property
    def _has_system_role(self) -> bool:
        return self._writes(REASONING, {"role": "system", "content": REASONING}, ASKED, ANSWERED)

    def _writes(self, text: str, *turns: Turn) -> bool:
        with suppress(ParspError):
            return text in self._apply(turns)
        return False

    def _fitted(self, turns: Sequence[Turn]) -> list[Turn]:
        fitted = [dict(turn) for turn in turns]
        for turn in fitted:
            if turn["role"] == "developer" and not self._writes(REASONING, turn | {"content": REASONING}, ASKED):
                turn["role"] = "system"
            if reasoning := turn.pop("reasoning_content", ""):
                if self._reasoning_key:
                    turn[self._reasoning_key] = reasoning
                elif self._writes(
                    REASONING, ASKED, ANSWERED | {"content": INLINE_REASONING.format(REASONING) + ANSWER}
                ):
                    self._say("The chat template has no place for reasoning, so it goes before the answer, in <think>.")
                    turn["content"] = INLINE_REASONING.format(reasoning) + text_of(turn)
        if len(fitted) > 1 and fitted[0]["role"] == "system" and not self._has_system_role:
            self._say("The chat template has no system role, so that text goes at the start of the first turn.")
            fitted[:2] = [preceded(fitted[1], text_of(fitted[0]) + "\n\n")]
        return fitted

    def _require_all_written(self, turns: Sequence[Turn], tools: Tools, text: str, with_marks: str) -> None:
        written = {found[0] for found in MARKS.finditer(with_marks)}
        for at, turn in enumerate(turns):
            has_calls = _mark(at, "C") in written or not turn.get("tool_calls")
            require(has_calls, f"the chat template does not write tool calls. {REMEDY}")
            has_text = _mark(at, "T") in written or not text_of(turn).strip()
            require(has_text, f"the chat template does not write the text of turn {at + 1} ({turn['role']}). {REMEDY}")
        require(not tools or text != self._apply(turns), f"the chat template does not write the tools. {REMEDY}")

    def _apply(self, turns: Sequence[Turn], tools: Tools = (), asking: bool = False) -> str:
        faults = []
        # Most templates take a call's arguments as they are, and some only as JSON text.
        for as_text in (False, True) if any(turn.get("tool_calls") for turn in turns) else (False,):
            try:
                text = self._tokenizer.apply_chat_template(
                    [self._given(turn, as_text) for turn in turns],
                    tools=list(tools) or None,
                    chat_template=self._source,
                    add_generation_prompt=asking,
                    tokenize=False,
                    **self._options,
                )
                return str(text)
            except Exception as error:  # A template can raise anything.
                faults.append(first_line(error))
        raise ParspError(f"the model's chat template refuses this row: {faults[0]}. Set chat_template to another.")

    def _given(self, turn: Turn, arguments_as_text: bool) -> Turn:
        given = {key: value for key, value in turn.items() if key != "weight"}
        if isinstance(content := turn["content"], list):
            given["content"] = [part if "text" in part else part | {part["type"]: ""} for part in content]
        elif self._in_parts:
            given["content"] = [_part(content)]
        if arguments_as_text and "tool_calls" in turn:
            given["tool_calls"] = [
                _changed(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in turn["tool_calls"]
            ]
        return given

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)


def _mark(turn: int, kind: str) -> str:
    return f"PARSP{turn}{kind}MARK"


def _marked(turn: Turn, at: int) -> Turn:
    def ended(text: str) -> str:
        # Before any trailing space, which a template may trim.
        kept = text.rstrip()
        return kept + _mark(at, "T") + text[len(kept) :] if kept else text

    if isinstance(content := turn["content"], list):
        last = max((place for place, part in enumerate(content) if part.get("text", "").strip()), default=None)
        marked = turn | {
            "content": [_part(ended(one["text"])) if place == last else one for place, one in enumerate(content)]
        }
    else:
        marked = turn | {"content": ended(content)}
    if calls := turn.get("tool_calls"):
        marked["tool_calls"] = [*calls[:-1], _changed(calls[-1], name=calls[-1]["function"]["name"] + _mark(at, "C"))]
    return marked


def _changed(call: dict[str, Any], **changes: str) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _shared_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
