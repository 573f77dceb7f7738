"""A conversation of any length as rows, in which each turn of the assistant is trained once, after its own prompt.

Turns share a row wherever the later one's prompt begins with the earlier one's row.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from parsp_mm.data.conversations import is_trained, text_of
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError
from parsp_mm.model.batches import Encoded

# No token is this long, so what lies beyond cannot fit, and tokenising it could take gigabytes.
CHARACTERS_PER_TOKEN = 100


class ConversationRows:
    def __init__(self, example: Example, last_turn_of: Callable[[Example], Encoded], limit: int) -> None:
        self._example, self._last_turn_of, self._limit = example, last_turn_of, limit
        turns = example.messages
        self._starts = [0, *[at for at, turn in enumerate(turns) if turn["role"] == "user"][1:]]
        sizes = (
            len(text_of(turn)) + len(str(turn.get("tool_calls", ""))) + len(turn.get("reasoning_content", ""))
            for turn in turns
        )
        self._characters = [0, *accumulate(size + CHARACTERS_PER_TOKEN for size in sizes)]
        self._row = lru_cache(32)(self._encode)

    def ending_at(self, turn: int, earliest: int = 0) -> Encoded:
        """With as much of its history as fits."""
        row = self._row(self._start_for(turn, earliest, turn), turn)
        if row is None:
            raise ParspError(
                f"turn {turn + 1} and what it answers take more than {self._limit} tokens. Raise max_tokens."
            )
        return row

    def all(self, stops: Collection[int]) -> list[Encoded]:
        waiting = [at for at, turn in enumerate(self._example.messages) if is_trained(turn)]
        rows: list[Encoded] = []
        while waiting:
            count = len(waiting) if self._row(0, waiting[-1]) else self._in_one_window(waiting)
            start = self._start_for(waiting[count - 1], 0, waiting[0])
            for turn in waiting[:count]:
                row = self.ending_at(turn, start)
                joined = _joined(rows[-1], row, stops) if rows else None
                rows[len(rows) - bool(joined) :] = [joined or row]
            del waiting[:count]
        return rows or [self.ending_at(len(self._example.messages) - 1)]

    def _in_one_window(self, turns: list[int]) -> int:
        start = self._starts[bisect_left(self._starts, turns[0] + 1) - 1]
        return _most(len(turns), lambda count: bool(self._row(start, turns[count - 1])))

    def _start_for(self, turn: int, earliest: int, latest: int) -> int:
        if self._row(earliest, turn):
            return earliest
        starts = self._starts[bisect_left(self._starts, earliest) : bisect_left(self._starts, latest + 1)]
        return starts[-_most(len(starts), lambda count: bool(self._row(starts[-count], turn)))]

    def _encode(self, start: int, turn: int) -> Encoded | None:
        system = self._characters[1] if start and self._example.messages[0]["role"] in ("system", "developer") else 0
        if system + self._characters[turn + 1] - self._characters[start] > CHARACTERS_PER_TOKEN * self._limit:
            return None
        row = self._last_turn_of(self._example.part(start, turn + 1, trained_from=turn))
        return replace(row, was_cut=start > 0) if row.length <= self._limit else None


def _most(count: int, fits: Callable[[int], bool]) -> int:
    """From 1 to `count`. It tries small numbers first, since a trial costs in proportion."""
    low = 1
    while 2 * low <= count and fits(2 * low):
        low *= 2
    return low + bisect_left(range(low + 1, min(2 * low, count + 1)), True, key=lambda more: not fits(more))


def _joined(first: Encoded, second: Encoded, stops: Collection[int]) -> Encoded | None:
    end = len(first.tokens)
    if first.answered or second.answered:
        return None
    # A template may end a turn with another stop token once the conversation has gone on.
    if end > len(second.prompt) or second.tokens[: end - 1] != first.inputs or second.tokens[end - 1] not in stops:
        return None
    return replace(second, trained=first.trained + second.trained[end:])
