"""A row's text stays text, even where it spells a token that would end a turn or begin another."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

BREAK = "PARSPBREAKMARK"
"""Goes inside such a token's spelling. The two sides are tokenised apart."""


class Shield:
    def __init__(self, spellings: Iterable[str]) -> None:
        options = "|".join(re.escape(one) for one in sorted(set(spellings)) if len(one.strip()) > 1)
        self._starts = re.compile(f"(?=(?:{options or '(?!)'})).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """With a break in each of them, at any depth."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {self(key): self(inner) for key, inner in value.items()}
        return [self(inner) for inner in value] if isinstance(value, list | tuple) else value


def across_breaks(
    text: str, first: Callable[[str], Sequence[int]], others: Callable[[str], Sequence[int]]
) -> tuple[int, ...]:
    start, *rests = text.split(BREAK)
    tokens = list(first(start))
    for rest in rests:
        tokens += others(rest)
    return tuple(tokens)
