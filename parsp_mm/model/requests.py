"""The user's own words in an encoded row, without what the template puts around them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from parsp_mm.data.examples import Example
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.model.own_text import fitting
from parsp_mm.model.prompts import Prompter

SHORT = 48
"""Tokens, with any instruction."""


@dataclass(frozen=True)
class Request:
    row: Encoded
    start: int
    end: int
    prompter: Prompter

    @cached_property
    def text(self) -> str:
        return self._text_before(self.end)

    def places(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """In the row, of the tokens that write any of these stretches of the text."""
        ends = [len(self._text_before(at)) for at in range(self.start, self.end + 1)]
        tokens = enumerate(pairwise(ends), start=self.start)
        return [at for at, (first, last) in tokens if any(first < end and last > start for start, end in spans)]

    def _text_before(self, end: int) -> str:
        return self.prompter.decode([token for token in self.row.tokens[self.start : end] if token >= 0])


class Requests:
    def __init__(self, backbone: Backbone) -> None:
        self._prompter = backbone.prompter
        probes = [Example(word) for word in ("A", "B")] + [Example(text=word, answer="a") for word in ("A", "B")]
        self._frames = [row.prompt for _, row in fitting(backbone, probes)]

    def all(self, rows: Sequence[Encoded]) -> list[Request]:
        return [self._of(row) for row in rows]

    def short(self, rows: Sequence[Encoded]) -> list[Request]:
        """Of the rows that are text alone, and have one answer at their end."""
        plain = [row for row in rows if len(row.prompt) + len(row.targets) == len(row.tokens)]
        found = self.all([row for row in plain if not (row.media or row.is_document)])
        return [one for one in found if one.end - one.start <= SHORT]

    def reworded(self, request: Request, text: str) -> Request:
        row, start, end = request.row, request.start, request.end
        tokens = self._prompter.tokenizer.encode(text, add_special_tokens=False)
        trained = (0.0,) * (start + len(tokens)) + row.trained[end:]
        row = replace(row, tokens=(*row.tokens[:start], *tokens, *row.tokens[end:]), trained=trained)
        return replace(request, row=row, end=start + len(tokens))

    def _of(self, row: Encoded) -> Request:
        pairs = list(zip(self._frames[::2], self._frames[1::2], strict=False))
        start = max((common_start([row.prompt[:-1], *pair]) for pair in pairs), default=0)
        ends = (common_start(one[::-1] for one in (row.prompt[start + 1 :], *pair)) for pair in pairs)
        return Request(row, start, len(row.prompt) - max(ends, default=0), self._prompter)
