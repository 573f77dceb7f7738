"""`parsp questions`: questions about documents, as rows that can be read, edited and learned beside them."""

from collections.abc import Iterator, Sequence

import torch

from parsp_mm import Example, Learner
from parsp_mm.errors import require
from parsp_mm.model.own_text import continued, fitting

from .study import Sentence, questions_about, rounds_for, sentences_in

ASKING = "{topic}{sentence}\n\nWrite one short question that this text answers. Write only the question."
QUESTIONS_A_SENTENCE, QUESTION_TOKENS = 6, 32


def questions(rows: Sequence[Example], writer: str | None, device: str) -> Iterator[Example]:
    """Without a writer, those that the study makes up anyway."""
    sentences = [one for row in rows if row.is_document for one in sentences_in(row.text)]
    require(bool(sentences), "there is no document with a sentence to ask about")
    if writer is None:
        return (row for one in sentences for turn in rounds_for(sentences) for row in questions_about(one, turn))
    return _written(Learner.from_pretrained(writer, device=device), sentences)


def _written(writer: Learner, sentences: Sequence[Sentence]) -> Iterator[Example]:
    backbone = writer._course.backbone
    topics = ["".join(f"{heading}\n" for heading in one.headings) for one in sentences]
    requests = [
        Example(ASKING.format(topic=topic, sentence=one.text), one.text)
        for topic, one in zip(topics, sentences, strict=True)
    ]
    asked = [pair for pair in fitting(backbone, requests, QUESTION_TOKENS) for _ in range(QUESTIONS_A_SENTENCE)]
    written = continued(backbone, [row.prompt for _, row in asked], QUESTION_TOKENS, torch.Generator().manual_seed(0))
    found = {}
    for (request, _), tokens in zip(asked, written, strict=True):
        question, mark, _rest = backbone.prompter.decode(tokens).partition("?")
        if mark and question.strip():
            found[question.strip().splitlines()[-1].lstrip(' "*') + mark] = request.answer
    return (Example(*pair) for pair in found.items())
