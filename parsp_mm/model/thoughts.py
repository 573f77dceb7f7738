"""How a chat template sets a model's reasoning apart from its answer."""

import re
from dataclasses import dataclass

INLINE = re.compile(r"(\s*(?:<think>\s*)?+)(.*?)(</think>\n*)(.*)", re.DOTALL)
"""Reasoning as a row spells it in an answer, whatever the model."""
PIECE = re.compile(r"<[^<>]*>|\[/?\w+\]|[\w=]+|.", re.DOTALL)
LAST_TAG = re.compile(r"[<\[][^<\[]*$")


def shared_start(first: str, second: str) -> str:
    """In whole tags and words, since `<think>` and `<tool_call>` have nothing in common."""
    pairs = zip(PIECE.finditer(first), PIECE.finditer(second), strict=False)
    return first[: next((one.start() for one, other in pairs if one[0] != other[0]), len(second))]


def inline(reasoning: str, answer: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def spelled_out(answer: str) -> tuple[str | None, str]:
    """The reasoning in a row's answer, and the rest."""
    found = INLINE.match(answer) if "</think>" in answer else None
    return (found[2].strip(), found[4]) if found else (None, answer)


@dataclass(frozen=True, kw_only=True)
class Thoughts:
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    """All between reasoning and an answer in words."""
    is_native: bool = False
    """False: the template knows nothing of reasoning."""
    is_prompted: bool = False
    """Whether its usual prompt opens a thought."""

    @classmethod
    def written_as(cls, asked: str, before: str, after: str) -> "Thoughts":
        """From what follows a user's turn in a prompt, and what surrounds the reasoning in the finished turn."""
        own = before.removeprefix(asked) if before.startswith(asked) else ""
        opening = own if own.strip() else "".join(LAST_TAG.findall(before))
        if not (opening and after.strip()):
            return cls.unwritten(asked)
        return cls(opening=opening, closing=after, is_native=True, is_prompted=asked.rstrip().endswith(opening.strip()))

    @classmethod
    def unwritten(cls, asked: str) -> "Thoughts":
        is_prompted = cls().is_opened_by(asked)
        return cls(is_native=is_prompted or cls().is_closed_by(asked), is_prompted=is_prompted)

    @property
    def end(self) -> str:
        """What ends the reasoning before a call as well."""
        first: str = PIECE.findall(self.closing.strip())[0]
        return first if first.endswith((">", "]")) else self.closing.strip()

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def has_begun(self, prompt: str, written: str) -> bool:
        return self.is_opened_by(prompt) or written.lstrip().startswith(self.opening.strip())

    def may_begin(self, written: str) -> bool:
        return self.opening.strip().startswith(written.strip())

    def in_reply(self, written: str) -> tuple[str | None, str]:
        """The reasoning in what a model wrote, and the rest. Reasoning that never ends leaves no answer."""
        opening = self.opening.strip()
        has_begun, text = written.lstrip().startswith(opening), written.lstrip().removeprefix(opening)
        # Some templates end an answer with the tag that ends a thought, so it proves none.
        if not has_begun and (self.end not in written or self.end != self.closing.strip()):
            return (text, "") if self.is_prompted else (None, written)
        reasoning, _, rest = text.partition(self.end)
        return reasoning.strip(), rest.removeprefix(shared_start(rest, self.closing.partition(self.end)[2]))

    def without_empty_one(self, said: str) -> str:
        empty = rf"\s*(?:{re.escape(self.opening.strip())})?\s*{re.escape(self.closing.strip())}\n*"
        return said[found.end() :] if (found := re.match(empty, said)) else said
