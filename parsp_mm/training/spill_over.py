"""Whether a task's answers are also given to requests that only begin as its own do. It needs no test rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import regex

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_text import continued
from parsp_mm.protection.look_alikes import ANSWER_TOKENS, written_requests
from parsp_mm.protection.objectives import Objective

REQUESTS = 16
WORD = regex.compile(r"\p{Han}|[^\W\p{Han}]+")
# So many words in a row seldom come by chance.
RUN = 5


@dataclass(frozen=True)
class LookAlikes:
    requests: list[str]
    prompts: list[tuple[int, ...]]
    before: list[str]

    @classmethod
    def written_for(cls, objective: Objective, rows: Sequence[Encoded], seed: int) -> Self:
        backbone, taught = objective.backbone, {row.prompt for row in rows}
        written = written_requests(backbone, objective.openings(rows), REQUESTS, seed)
        prompts = {text: row.prompt for text, row in written if row.prompt not in taught}
        return cls(list(prompts), list(prompts.values()), _answers(backbone, list(prompts.values())))

    def asked_again(self, backbone: Backbone, rows: Sequence[Encoded]) -> list[dict[str, Any]]:
        """Each with the answers before and after, and whether the new one has taken from those of the rows."""
        texts = list(map(backbone.prompter.answer_text, {row.targets for row in rows})) if self.prompts else []
        answers = zip(self.requests, self.before, _answers(backbone, self.prompts), strict=True)
        taught = {run for text in texts for run in _runs(text, min(RUN, len(WORD.findall(text))))}
        return [
            {"request": request, "before": old, "after": new, "has_spilled": has_spilled(taught, request, old, new)}
            for request, old, new in answers
        ]


def has_spilled(taught: set[tuple[str, ...]], request: str, before: str, after: str) -> bool:
    """It has gained a long run of taught words, or has become a short taught answer."""
    whole = {tuple(WORD.findall(after.lower()))} if after != before else set()
    return bool(taught & (whole | _runs(after, RUN)) - _runs(before, RUN) - _runs(request, RUN) - {()})


def _runs(text: str, length: int) -> set[tuple[str, ...]]:
    words = WORD.findall(text.lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def _answers(backbone: Backbone, prompts: Sequence[tuple[int, ...]]) -> list[str]:
    return [backbone.prompter.decode(tokens).strip() for tokens in continued(backbone, prompts, ANSWER_TOKENS)]
