"""What a task's answers look like, for metrics that say whether they suit them."""

from collections.abc import Sequence
from statistics import fmean

import regex

from parsp_mm import Example
from parsp_mm.hashing import sample

from .words import UNSPACED

ROWS_LOOKED_AT = 1000
WORDS_OF_A_LABEL = 8
WORDS_OF_A_SENTENCE = 4
CHARACTERS_OF_A_WORD = 2
SHARE_OF_PROSE = 0.2
FULL_STOP = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']?\s*$")


def length(text: str) -> float:
    """In words, roughly."""
    rest, characters = UNSPACED.subn(" ", text)
    return sum(any(map(str.isalnum, word)) for word in rest.split()) + characters / CHARACTERS_OF_A_WORD


def some_answers(rows: Sequence[Example]) -> list[str]:
    return [row.answer for row in sample(rows, ROWS_LOOKED_AT, 0)]


def repeat(texts: Sequence[str]) -> bool:
    """As labels do."""
    return len(set(texts)) <= max(1, len(texts) / 2)


def are_prose(rows: Sequence[Example]) -> bool:
    """One long label among short ones does not make them prose, nor does a sentence that is one of the options."""
    if all(row.choices for row in rows):
        return False
    return fmean(map(_is_prose, some_answers(rows))) >= SHARE_OF_PROSE


def _is_prose(text: str) -> bool:
    return length(text) >= (WORDS_OF_A_SENTENCE if FULL_STOP.search(text) else WORDS_OF_A_LABEL + 1)
