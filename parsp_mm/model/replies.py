"""From what a model wrote to what a server would hand over: its reasoning apart, and its text and calls."""

from contextlib import suppress
from functools import cached_property

from parsp_mm.data.conversations import Turn, answer_of
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError
from parsp_mm.model.calls import CallForm, parsed_by
from parsp_mm.model.exchanges import exchange
from parsp_mm.model.templates import ANSWER, ANSWERED, ASKED, ChatTemplate
from parsp_mm.model.thoughts import INLINE


class Replies:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._thoughts = template, template.thoughts

    def read(self, example: Example, written: str) -> str:
        """In the form of the example's own answer, which may spell out reasoning, and has a line for each call."""
        reasoning, reply = self.parted(written)
        if example.tools or any(turn.get("tool_calls") for turn in example.messages):
            turn = self._parsed(example, written) or self._calls.read(reply, example.tools)
            reply = answer_of(turn) if turn else reply
        if "</think>" not in example.answer or not (form := INLINE.match(example.answer)):
            return reply
        return form[1] + (reasoning or "") + form[2][len(form[2].rstrip()) :] + form[3] + reply.lstrip("\n")

    def parted(self, written: str) -> tuple[str | None, str]:
        """The reasoning, if there is any, and the reply."""
        reasoning, reply = self._thoughts.in_reply(written)
        before, after = self._around_answer
        return reasoning, reply.removeprefix(self._heading).removeprefix(before).removesuffix(after)

    @cached_property
    def _heading(self) -> str:
        """After a tool's result, a template may leave it to the model."""
        heading = self._template.after_question(asking=True).removeprefix(self._template.after_question())
        return heading if heading.startswith("<") else ""

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        before, _, after = self._thoughts.in_reply(self._written(ANSWERED))[1].partition(ANSWER)
        return before, after

    @cached_property
    def _calls(self) -> CallForm:
        return CallForm(lambda turn: self.parted(self._written(turn))[1])

    def _parsed(self, example: Example, written: str) -> Turn | None:
        template = self._template
        if not getattr(template.tokenizer, "response_template", None):
            return None
        ended = written + template.tokenizer.decode([template.end_of_call])
        return parsed_by(template.tokenizer, ended, template.trial(ASKED, asking=True), example.tools)

    def _written(self, turn: Turn) -> str:
        with suppress(ParspError):
            found = exchange(self._template, [ASKED, turn], ())
            ending = found.ending
            for stop in self._template.closers:
                ending = ending.partition(self._template.tokenizer.decode([stop]))[0]
            return found.said + ending
        return ""
