"""Prompt rule 1, by which the runs of formats 1 to 4 were taught and scored, and so must go on being asked.

Its prompt is as much of a server's as the finished conversation begins with.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from parsp_mm.data.conversations import Turn, text_of
from parsp_mm.model.batches import common_start
from parsp_mm.model.exchanges import MARKS, marked, marks_of
from parsp_mm.model.templates import ANSWER, ANSWERED, ASKED, REASONING, ChatTemplate, Tokens, Tools
from parsp_mm.model.thoughts import inline


class CutTemplate(ChatTemplate):
    @cached_property
    def within_turn(self) -> list[int]:
        return []

    def cut(self, turns: Sequence[Turn], tools: Tools, tokenise: Callable[[str], Tokens]) -> tuple[Tokens, int, int]:
        """The conversation's tokens, and where the last turn's begin and its text ends."""
        with_marks = [marked(self._inlined(turn), at) for at, turn in enumerate(turns)]
        finished, asked = self.render(with_marks, tools), self.render(with_marks[:-1], tools, asking=True)
        tokens = tokenise(MARKS.sub("", finished))
        ends = {found[0]: found.end() for found in reversed(list(MARKS.finditer(finished)))}
        last = next((found for found in reversed(list(MARKS.finditer(asked))) if found[0] in ends), None)
        prompt = finished[: ends[last[0]]] + asked[last.end() :] if last else asked
        body = finished[: max(ends.get(mark, 0) for mark in marks_of(len(turns) - 1))]
        start, end = (common_start([tokenise(MARKS.sub("", text)), tokens]) for text in (prompt, body))
        return tokens, start, max(start, end)

    def reply_in(self, written: str) -> str:
        return written.rpartition(self._before_answer)[2] if self._before_answer else written

    @cached_property
    def _reasoned(self) -> str:
        return self.after_question(ANSWERED | {"reasoning_content": REASONING})

    @property
    def _before_answer(self) -> str:
        _, found, after = self._reasoned.partition(REASONING)
        return after.partition(ANSWER)[0].strip() if found else "</think>"

    def _copies_tools(self) -> bool:
        return False

    def _writes_system(self, turn: Turn) -> bool:
        return REASONING in self.trial(turn, ASKED, ANSWERED)

    def _inlined(self, turn: Turn) -> Turn:
        if not (reasoning := turn.get("reasoning_content")) or REASONING in self._reasoned:
            return turn
        is_kept = REASONING in self.after_question(ANSWERED | {"content": inline(REASONING, ANSWER)})
        return turn | {"reasoning_content": ""} | ({"content": inline(reasoning, text_of(turn))} if is_kept else {})
