"""Which old test rows a correction covers. That follows from its rows, never from what the model makes of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from parsp_mm.data.task import Task
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL
from parsp_mm.model.decoding import answer
from parsp_mm.protection.rehearsal import overruled

ROWS_ASKED = 256
# Fewer rows say too little about a whole label.
FEWEST_FOR_LABEL = 8
WORD = regex.compile(r"\w+")
# A number, or a name that does not begin the answer.
FACT = regex.compile(r"\b\d\w*|(?<=\w\W+)\p{Lu}\w+")

Tokens = frozenset[int]


@dataclass(frozen=True)
class Asked:
    prompt: tuple[int, ...]
    answer: str
    given: str | None = None
    """For a correction's row, what the model answered before it."""


def plain(text: str | None) -> str:
    return (text or "").strip().lower()


def rows_of_correction(backbone: Backbone, task: Task) -> list[Asked]:
    """Its train and test rows, some of them with the model's present answer."""
    examples = [one for row in task.rows("train") for one in row.questions()] + task.questions
    pairs = [
        (one, row)
        for one in examples
        if one.answer
        for row in backbone.windows(one, task.max_text_tokens, task.cut)[:1]
    ]
    short = sample([pair for pair in pairs if pair[1].has_label], ROWS_ASKED, 0)
    given = {}
    for group in backbone.passes([row for _, row in short], LONGEST_LABEL) if short else ():
        for at, text in zip(group, answer(backbone, [short[at][1] for at in group], LONGEST_LABEL), strict=True):
            given[short[at][1].prompt] = plain(backbone.read(short[at][0], text).text)
    return [Asked(row.prompt, plain(one.answer), given.get(row.prompt)) for one, row in pairs]


def still_overruled(before: Sequence[Asked], after: Sequence[Asked]) -> list[bool]:
    """For each of a correction's rows that got another answer than its own, whether it still gets that one."""
    return [
        old.given == new.given for old, new in zip(before, after, strict=True) if old.given not in (None, old.answer)
    ]


def outdated_rows(answers: Sequence[str], document: str) -> list[int]:
    """A document that has the facts of most of these answers is their source's new version, and overrules the rest."""
    words = set(WORD.findall(document.lower()))
    facts = [FACT.findall(answer) or WORD.findall(answer) for answer in answers]
    gone = [at for at, own in enumerate(facts) if not words.issuperset(map(str.lower, own))]
    return gone if 2 * len(gone) < len(answers) else []


def covered_rows(old: Sequence[Asked], correction: Sequence[Asked]) -> list[int]:
    """Those that it answers otherwise, and those like the rows in which it overrules their answer."""
    wanted = {row.prompt: row.answer for row in correction}
    covered = {at for at, row in enumerate(old) if wanted.get(row.prompt, row.answer) != row.answer}
    labels = overruled([(row.answer, row.given) for row in correction if row.given is not None])
    for label in labels & {row.answer for row in old}:
        scope = _Scope(
            changed=list({frozenset(row.prompt) for row in correction if row.given == label != row.answer}),
            kept=[frozenset(row.prompt) for row in correction if row.answer == label],
            elsewhere=frozenset(token for row in old if row.answer != label for token in row.prompt),
        )
        covered |= {at for at, row in enumerate(old) if row.answer == label and scope.holds(frozenset(row.prompt))}
    return sorted(covered)


class _Scope:
    """Of a correction within one old answer: it has rows that change that answer, and may have some that keep it."""

    def __init__(self, changed: list[Tokens], kept: list[Tokens], elsewhere: Tokens) -> None:
        uses = Counter(token for row in changed for token in row)
        self._changed, self._kept = frozenset(uses), frozenset().union(*kept)
        self._subject = frozenset.intersection(*changed) - elsewhere - self._kept if len(changed) > 1 else None
        self._is_broad = len(changed) >= FEWEST_FOR_LABEL
        self._variety = max(sum(uses[token] == 1 for token in row) / len(row) for row in changed)

    def holds(self, row: Tokens) -> bool:
        """If its rows share a subject, a row on that. Otherwise one that is no newer to them than they are."""
        if self._subject:
            return self._subject <= row
        new = len(row - self._changed)
        return self._is_broad and new / len(row) <= self._variety and new < len(row - self._kept)
