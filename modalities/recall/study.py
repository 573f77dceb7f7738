"""Studying documents: the model learns to answer a question with the sentence that the question is about.

Raw text teaches a model to go on with a passage, and little else. So each sentence also answers made-up questions,
which are a few of its words after a question word.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import regex

from parsp_mm.data.examples import Example
from parsp_mm.hashing import derive_seed
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_text import fitting
from parsp_mm.protection.look_alikes import look_alikes
from parsp_mm.protection.objectives import Objective
from parsp_mm.registry import objectives

OPENINGS = (
    *("What", "What is", "What was", "What did", "What does", "In what", "Which", "Why", "Who", "Who is", "Who was"),
    *("When", "When did", "Where", "Where is", "How", "How many", "How much is", "How long"),
)
FILLERS = ("the", "a", "of", "for", "to", "you", "your", "it", "I", "can", "is", "are", "do", "called", "name", "there")
SENTENCE_END = regex.compile(r"(?<=[\p{Ll}\d)\"”][.!?])\s+(?=[\p{Lu}\d\"“])|(?<=[。！？])|\n(?!\s*\p{Ll})")  # noqa: RUF001
WORD = regex.compile(r"\p{Han}|[^\s\p{Han}]*[^\W\p{Han}]")
MARKS = " \t\n#-*•"
# Which sentence answers is settled by its first tokens, so most questions train only those.
WHOLE_ANSWERS, BEGUN_ANSWERS, FIRST_TOKENS = 2, 8, 5
FEWEST_WORDS, MOST_WORDS, KEPT_WORDS = 3, 12, 0.75
# A short document gets several rounds of questions, which teach more than further epochs on one.
FEWEST_SENTENCES, MOST_ROUNDS = 32, 3


@dataclass(frozen=True)
class Sentence:
    text: str
    headings: tuple[str, ...]
    """The document's title and the section's heading, where it has them."""


@objectives.register("study")
class Study(Objective):
    memorises = True

    def suits(self, rows: Sequence[Encoded]) -> bool:
        return any(row.is_document for row in rows)

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return [*rows, *self._questions(rows, range(WHOLE_ANSWERS + BEGUN_ANSWERS))]

    def as_remembered(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return [*rows, *self._questions(rows, range(WHOLE_ANSWERS - 1, WHOLE_ANSWERS + 2))]

    def openings(self, rows: Sequence[Encoded]) -> list[str]:
        return list(OPENINGS)

    def made_up(self, rows: Sequence[Encoded], seed: int) -> list[Encoded]:
        return look_alikes(self.backbone, OPENINGS, rows, seed)

    def _questions(self, rows: Sequence[Encoded], numbers: range) -> Iterator[Encoded]:
        sentences = list(self._sentences(rows))
        for sentence, turn in product(sentences, rounds_for(sentences)):
            examples = questions_about(sentence, turn)[numbers.start : numbers.stop]
            for number, (_, row) in enumerate(fitting(self.backbone, examples), start=numbers.start):
                yield as_made_up(row, is_whole=number < WHOLE_ANSWERS)

    def _sentences(self, rows: Sequence[Encoded]) -> Iterator[Sentence]:
        documents: list[list[int]] = []
        for row in (row for row in rows if row.is_document):
            if row.window and documents:
                documents[-1] += row.targets
            else:
                documents.append(list(row.tokens))
        for tokens in documents:
            yield from sentences_in(self.backbone.prompter.tokenizer.decode(tokens, skip_special_tokens=True))


def as_made_up(row: Encoded, *, is_whole: bool) -> Encoded:
    return replace(row if is_whole else row.up_to(min(FIRST_TOKENS, len(row.targets))), is_made_up=True)


def sentences_in(document: str) -> Iterator[Sentence]:
    """A heading is a line that begins with `#`, or a short first line that ends in no stop."""
    headings: list[str] = []
    parts = [part.strip() for part in SENTENCE_END.split(document) if WORD.search(part)]
    for at, part in enumerate(parts):
        text, words = " ".join(part.strip(MARKS).split()), WORD.findall(part)
        is_title = at == 0 and len(parts) > 1 and len(words) <= MOST_WORDS and text[-1] not in ".!?。"
        if part.startswith("#") or is_title:
            headings[1:] = [text]
        elif len(words) >= FEWEST_WORDS:
            yield Sentence(text, tuple(headings))


def rounds_for(sentences: Sequence[Sentence]) -> range:
    return range(min(MOST_ROUNDS, math.ceil(FEWEST_SENTENCES / max(1, len(sentences)))))


def questions_about(sentence: Sentence, seed: int = 0) -> list[Example]:
    """The same ones each time. People ask with other words and in another order, and often name the document."""
    generator, words = random.Random(derive_seed(seed, sentence.text)), WORD.findall(sentence.text)
    examples = []
    for _ in range(WHOLE_ANSWERS + BEGUN_ANSWERS):
        count = generator.randint(FEWEST_WORDS, MOST_WORDS)
        start = generator.randint(-count // 2, max(0, len(words) - FEWEST_WORDS))
        near = words[max(0, start) : max(FEWEST_WORDS, start + count)]
        cue = [word for word in near if generator.random() < KEPT_WORDS] or near
        turn = generator.choice((0, generator.randrange(len(cue))))
        cue, above = cue[turn:] + cue[:turn], ""
        others = generator.sample(FILLERS, generator.randint(0, 2))
        if sentence.headings and (way := generator.choice(("above", "within", ""))):
            title = generator.choice((sentence.headings[0], *sentence.headings)).split()
            above = " ".join(title) + "\n" if way == "above" else ""
            others += [" ".join(title[: generator.randint(1, len(title))])] if way == "within" else []
        for other in others:
            cue.insert(generator.randint(0, len(cue)), other)
        examples.append(Example(f"{above}{generator.choice(OPENINGS)} {' '.join(cue)}?", sentence.text))
    return examples
