"""A model's chat template, and what trial conversations show of it. No template is known by name."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.conversations import Turn
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.model.served_template import TOOLS_AS_GIVEN, with_opening, with_options, with_system
from parsp_mm.model.thoughts import Thoughts

Tokens = tuple[int, ...]
Tools = Sequence[Mapping[str, Any]]

QUESTION, ANSWER, REASONING = "PARSPQUESTION", "PARSPANSWER", "PARSPREASONING"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ASKED: Turn = {"role": "user", "content": QUESTION}
ANSWERED: Turn = {"role": "assistant", "content": ANSWER}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "?"}}, "required": []}
RESULT: Turn = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": REASONING}


def read_template(path: str | Path | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ParspError(f"chat_template must name a template's file: {first_line(error)[:200]}") from error


def calling(name: str, **arguments: Any) -> Turn:
    call = {"id": RESULT["tool_call_id"], "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def changed_call(call: dict[str, Any], **changes: str) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, settings: Any, opening: str, *, in_parts: bool) -> None:
        """`in_parts`: every content goes in as a list of parts, as a processor's template expects."""
        self.tokenizer, self.in_parts = tokenizer, in_parts
        self.source = with_options(source, settings.template_options, settings.date)
        self._said: set[str] = set()
        self.in_parts = in_parts or ANSWER not in self.trial(ASKED, ANSWERED)
        self._has_system_role = self._writes_system({"role": "system", "content": REASONING})
        self._has_developer_role = REASONING in self.trial({"role": "developer", "content": REASONING}, ASKED)
        self.thoughts = self._find_thoughts()
        self.source = (TOOLS_AS_GIVEN if self._copies_tools() else "") + self.source
        self.source = with_system(
            with_opening(self.source, opening), settings.system, in_parts=self.in_parts, has_role=self._has_system_role
        )
        """With the run's settings written in."""

    def render(self, turns: Sequence[Turn], tools: Tools = (), *, asking: bool = False) -> str:
        if turns[0]["role"] == "system" and not self._has_system_role:
            self.say("The chat template has no system role, so that text goes at the start of the first turn.")
        return self._apply(self._renamed(turns), tools, asking)

    def as_sent(self, turns: Sequence[Turn]) -> list[Turn]:
        return [self._given(turn, False) for turn in self._renamed(turns)]

    def trial(self, *turns: Turn, tools: Tools = (), asking: bool = False) -> str:
        """Empty if the template refuses."""
        with suppress(ParspError):
            return self._apply(turns, tools, asking)
        return ""

    def after_question(self, *turns: Turn, asking: bool = False) -> str:
        return self.trial(ASKED, *turns, asking=asking).rpartition(QUESTION)[2]

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)

    @cached_property
    def end_token(self) -> int:
        """What closes an answer, which need not be the tokenizer's end of text."""
        found = self._closing(ANSWERED) or self._ends_inner_turn or [self.tokenizer.eos_token_id]
        require(found[0] is not None, "neither the chat template nor the tokenizer ends an answer")
        return int(found[0])

    @cached_property
    def end_of_call(self) -> int:
        call, usual = calling(ANSWER, a=1), [self.end_token, *self._ends_inner_turn]
        if not (after := self._closing(call)) or set(after) & set(usual):
            return self.end_token
        # Where the last token of a call is only its own bracket, the result's heading ends the turn.
        if self.tokenizer.decode(after[-1:]).startswith("</"):
            return next(iter(self._closing(call, RESULT)[len(after) :]), self.end_token)
        return after[-1]

    @cached_property
    def closers(self) -> list[int]:
        return list(dict.fromkeys([self.end_token, *self._ends_inner_turn, self.end_of_call]))

    @cached_property
    def frame(self) -> list[str]:
        """The added tokens with which turns begin and end."""
        text = self.trial({"role": "system", "content": "?"}, ASKED, ANSWERED, ASKED, asking=True)
        spelled = (str(self._added[token]) for token in self._added_in(text or self.trial(ASKED, ANSWERED)))
        return [one for one in spelled if one not in ("<think>", "</think>")]

    @cached_property
    def writes_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": ANSWER, "description": "?", "parameters": SCHEMA}}
        return ANSWER in self.trial(ASKED, tools=[tool], asking=True)

    @cached_property
    def _ends_inner_turn(self) -> list[int]:
        after = self.after_question(ANSWERED, {"role": "user", "content": REASONING}).partition(ANSWER)[2]
        return [token for token in self._added_in(after.partition(REASONING)[0])[:1] if token not in self.within_turn]

    @cached_property
    def within_turn(self) -> list[int]:
        """The added tokens between reasoning and its answer, at which no server stops."""
        return self._added_in(self.thoughts.closing)

    def _closing(self, *turns: Turn) -> list[int]:
        """The added tokens that follow the answer."""
        after = self.after_question(*turns).rpartition(ANSWER)
        found = self._added_in(after[2].partition(REASONING)[0] if after[1] else "")
        return [token for token in found if token not in self.within_turn]

    def _added_in(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return [token for token in tokens if token in self._added and str(self._added[token]).strip()]

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self.tokenizer.added_tokens_decoder)

    def _renamed(self, turns: Sequence[Turn]) -> list[Turn]:
        return [
            turn | {"role": "system"} if turn["role"] == "developer" and not self._has_developer_role else turn
            for turn in turns
        ]

    def _copies_tools(self) -> bool:
        """As JSON, whatever keys they have."""
        bare = {"name": ANSWER, "parameters": SCHEMA}
        return json.dumps(bare) in self.trial(ASKED, tools=[{"type": "function", "function": bare}], asking=True)

    def _writes_system(self, turn: Turn) -> bool:
        return REASONING in self.trial(turn, ASKED, asking=True)

    def _find_thoughts(self) -> Thoughts:
        asked, reasoned = self.after_question(asking=True), {"reasoning_content": REASONING}
        before, found, after = self.after_question(ANSWERED | reasoned).partition(REASONING)
        if found:
            return Thoughts.written_as(asked, before, after.partition(ANSWER)[0])
        # Some write it only before a call.
        before, found, after = self.after_question(calling(ANSWER, a=1) | reasoned).partition(REASONING)
        if found and (tag := re.match(r"\s*<[^<>]*>", after)):
            return Thoughts.written_as(asked, before, tag[0])
        return Thoughts.unwritten(asked)

    def _apply(self, turns: Sequence[Turn], tools: Tools, asking: bool) -> str:
        faults = []
        # Most templates take a call's arguments as they are, and some only as JSON text.
        for as_text in (False, True) if any(turn.get("tool_calls") for turn in turns) else (False,):
            try:
                text = self.tokenizer.apply_chat_template(
                    [self._given(turn, as_text) for turn in turns],
                    tools=list(tools) or None,
                    chat_template=self.source,
                    add_generation_prompt=asking,
                    tokenize=False,
                )
                return str(text)
            except Exception as error:  # A template can raise anything.
                faults.append(first_line(error))
        raise ParspError(f"the model's chat template refuses this row: {faults[0]}. Set chat_template to another.")

    def _given(self, turn: Turn, arguments_as_text: bool) -> Turn:
        given = {key: value for key, value in turn.items() if key not in ("weight", "reasoning_content")}
        if reasoning := turn.get("reasoning_content"):
            given |= dict.fromkeys(REASONING_KEYS, reasoning)
        if isinstance(content := turn["content"], list):
            given["content"] = [part if "text" in part else part | {part["type"]: ""} for part in content]
        elif self.in_parts:
            given["content"] = [text_part(content)]
        if arguments_as_text and "tool_calls" in turn:
            given["tool_calls"] = [
                changed_call(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in turn["tool_calls"]
            ]
        return given
