"""Facts are written at their subject, in lower layers. At the answer, questions about others look the same."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import regex
import torch
from torch.nn.functional import normalize

from parsp_mm.hashing import sample
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.model.blocks import Block
from parsp_mm.model.decoding import answer
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.model.requests import Request, Requests
from parsp_mm.protection.objectives import Objective
from parsp_mm.registry import objectives

WORD = regex.compile(r"\w+(?:[-.]\w+)*")
NUMBER = regex.compile(r"\b\d+(?:\.\d+)?\b")
# The layers that are written in, as shares of the depth.
LOWEST, HIGHEST = 0.15, 0.29
# Labels hardly grow in number with the rows. Facts' answers grow faster than this power of their subjects.
GROWTH = 0.7
MOST_ANSWERS_A_NAME, MOST_NEW_WORDS = 3, 4
ROWS_JUDGED, ROWS_ASKED, REPLY_TOKENS = 512, 16, 24
EPOCHS, LEAD_INS, LEAD_IN_WORDS, STAND_INS = 8, 2, 4, 16


@objectives.register("facts")
class Facts(Objective):
    """Short requests that name something, with answers that differ and are not copied from the request."""

    memorises = True
    pace = 2.0

    def suits(self, rows: Sequence[Encoded]) -> bool:
        rows = sample(list(dict.fromkeys(rows)), ROWS_JUDGED, 0)
        requests = Requests(self.backbone).short([row for row in rows if row.has_label])
        common = self._common_words(requests)
        named = {one.row: names for one in requests if (names := _names(one.text, common, inner_only=True))}
        subjects = {tuple(name[0] for name in names) for names in named.values()}
        contents = {self._content(one) for one in requests if one.row in named and not self._is_worked_out(one)}
        contents -= {frozenset()}
        return 2 * len(named) > len(rows) and len(contents) >= len(subjects) ** GROWTH

    def is_needed(self, rows: Sequence[Encoded]) -> bool:
        """Answers that the model knows teach it a form, which should carry over to other subjects."""
        asked = Requests(self.backbone).short(across_answers(rows, ROWS_ASKED, 0))
        replies = answer(self.backbone, [one.row for one in asked], REPLY_TOKENS) if asked else []
        known = [self._content(one) <= _words(reply) for one, reply in zip(asked, replies, strict=True)]
        return 2 * sum(known) <= len(known)

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        requests = Requests(self.backbone).all(rows)
        common = self._common_words(requests)
        return [self._marked(one, common) for one in requests]

    def as_remembered(self, rows: Sequence[Encoded]) -> list[Encoded]:
        """An answer that several subjects have is no label. Rehearsed as one, it would be given for any subject."""
        marked, subjects = self.as_trained(rows), defaultdict(list)
        for row in marked:
            subjects[row.targets].append({row.tokens[at] for at in row.subject})
        shared = {targets: set.intersection(*own) for targets, own in subjects.items()}
        return [*(replace(row, is_made_up=not shared[row.targets]) for row in rows), *marked]

    def made_up(self, rows: Sequence[Encoded], seed: int) -> list[Encoded]:
        """The same requests after a few other words, so that a subject is known wherever it stands."""
        reader, generator = Requests(self.backbone), random.Random(seed)
        leads = [" ".join(one.answer.split()[:LEAD_IN_WORDS]).rstrip(".,:") for one in packaged_prompts("general")]
        requests = [one for one in reader.all(rows) if not one.row.media]
        common = self._common_words(requests)
        return [
            self._marked(reader.reworded(one, f"{lead}. {one.text}"), common, len(lead) + 2)
            for one in requests
            for lead in generator.sample(leads, LEAD_INS)
        ]

    @torch.no_grad()
    def held(self, rows: Sequence[Encoded]) -> list[Encoded]:
        """The requests up to other subjects, whose last token is one of the nearest to the true one."""
        rows, decode = [row for row in rows if row.subject and not row.media], self.backbone.prompter.decode
        table = self.backbone.model.get_input_embeddings().weight.float()
        table = normalize(table - table.mean(dim=0), dim=1)
        nearest = (table[[row.tokens[row.subject[-1]] for row in rows]] @ table.T).topk(STAND_INS).indices.tolist()
        return [
            Encoded.of((*row.tokens[: row.subject[-1]], other), (0,))
            for row, others in zip(rows, nearest, strict=True)
            for other in others
            if not _is_respelling(decode([other]), decode([row.tokens[row.subject[-1]]]))
        ]

    def least_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        return EPOCHS

    def blocks(self) -> Sequence[Block]:
        first, last = (int(share * len(self.backbone.layouts)) for share in (LOWEST, HIGHEST))
        return [block for block in self.backbone.blocks if block.kind == "ffn" and first <= block.layer <= last]

    def _content(self, request: Request) -> frozenset[str]:
        return _words(self.backbone.prompter.answer_text(request.row.targets)) - _words(request.text)

    def _is_worked_out(self, request: Request) -> bool:
        """A translation has many new words, and a sum is a number from numbers."""
        content, numbers = self._content(request), NUMBER.findall(request.text)
        return len(content) > MOST_NEW_WORDS or (len(numbers) > 1 and all(map(NUMBER.fullmatch, content)))

    def _common_words(self, requests: Sequence[Request]) -> set[str]:
        """Those that come with so many answers that they cannot be what tells them apart."""
        answers = defaultdict(set)
        for one in requests:
            for word in WORD.findall(one.text):
                answers[word].add(one.row.targets)
        return {word for word, own in answers.items() if len(own) > MOST_ANSWERS_A_NAME}

    def _marked(self, request: Request, common: set[str], start: int = 0) -> Encoded:
        text = " " * start + request.text[start:]
        words = list(WORD.finditer(text))
        subject = _names(text, common) or [word for word in words if word[0] not in common] or words
        # A name is known at its last token. Its other pieces occur in other names too, and would carry the fact there.
        starts = {word.start() for word in subject}
        ends = [(word.end() - 1, word.end()) for word in subject if word.end() + 1 not in starts]
        places = request.places(ends) or [len(request.row.prompt) - 1]
        # A model keeps its first position for attention to rest on, and reads nothing from it.
        return replace(request.row, subject=tuple(sorted({min(max(1, at), request.row.length - 1) for at in places})))


def _names(text: str, common: set[str], *, inner_only: bool = False) -> list[regex.Match[str]]:
    """Words with a capital, and numbers after them. A sentence's first has one anyway, so it needs a name after it."""
    names: list[regex.Match[str]] = []
    firsts: list[regex.Match[str]] = []
    for word in WORD.finditer(text):
        before = text[: word.start()].rstrip(" \"'(")
        follows_name = any(one.end() == len(before) for one in (*names, *firsts))
        if (word[0] != word[0].lower() and len(word[0]) > 1) or (word[0].isdigit() and follows_name):
            (firsts if before[-1:] in ".?!:\n" else names).append(word)
    starts = {word.start() for word in names}
    firsts = [word for word in firsts if word.end() + 1 in starts or not (names or inner_only)]
    return [word for word in sorted(names + firsts, key=lambda word: word.start()) if word[0] not in common]


def _words(text: str) -> frozenset[str]:
    return frozenset(WORD.findall(text.lower()))


def _is_respelling(first: str, second: str) -> bool:
    return first.strip().lower()[:4] == second.strip().lower()[:4]
