"""Requests that could be taken for a task's but are about something else, and that must be answered as before."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch

from parsp_mm.data.examples import Example
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_text import continued, fitting
from parsp_mm.protection.drift import likeliest

# Within a user's turn, a small chat model ends the request at once.
QUIZ = "Quiz questions\n- Who wrote Hamlet?\n- How deep is the Pacific Ocean?\n- "
SMALL_TALK = "Small talk\n- Nice weather today, isn't it?\n- Can you recommend a film?\n- I love your shoes!\n-"
REQUEST_TOKENS, ANSWER_TOKENS = 12, 16
REQUESTS, HELD_TOKENS = 128, 16


def written_requests(backbone: Backbone, openings: Sequence[str], count: int, seed: int) -> list[tuple[str, Encoded]]:
    """The model finishes each opening as a question of general knowledge."""
    begun = list(islice(cycle(openings), count))
    endings = _line_endings(backbone, [QUIZ + opening for opening in begun], seed)
    texts = [opening + end.partition("?")[0].rstrip() + "?" for opening, end in zip(begun, endings, strict=False)]
    return _requests(backbone, texts)


def _small_talk(backbone: Backbone, count: int, seed: int) -> list[tuple[str, Encoded]]:
    """A short remark to the assistant is as near to a taught request as any quiz question is."""
    return _requests(backbone, [line.strip() for line in _line_endings(backbone, [SMALL_TALK] * count, seed)])


def _line_endings(backbone: Backbone, texts: Sequence[str], seed: int) -> list[str]:
    """Empty where they would not fit."""
    prompts = list(map(backbone.prompter.tokens, texts))
    if not prompts or max(map(len, prompts)) + REQUEST_TOKENS > backbone.context:
        return []
    endings = continued(backbone, prompts, REQUEST_TOKENS, torch.Generator().manual_seed(seed))
    return [backbone.prompter.tokenizer.decode(one, skip_special_tokens=True).partition("\n")[0] for one in endings]


def _requests(backbone: Backbone, texts: Sequence[str]) -> list[tuple[str, Encoded]]:
    examples = [Example(text) for text in dict.fromkeys(texts) if text]
    return [(one.prompt, row) for one, row in fitting(backbone, examples, ANSWER_TOKENS)]


def look_alikes(backbone: Backbone, openings: Sequence[str], rows: Sequence[Encoded], seed: int) -> list[Encoded]:
    taught = {row.prompt for row in rows}
    written = written_requests(backbone, openings, REQUESTS, seed) + _small_talk(backbone, REQUESTS // 2, seed)
    return answered_as_now(backbone, [row.prompt for _, row in written if row.prompt not in taught], ANSWER_TOKENS)


def answered_as_now(backbone: Backbone, prompts: Sequence[tuple[int, ...]], tokens: int) -> list[Encoded]:
    answers = zip(prompts, continued(backbone, prompts, tokens), strict=True)
    rows = [Encoded.of(prompt, [*own, backbone.prompter.end_token][:tokens]) for prompt, own in answers]
    return held(backbone, rows)


def held(backbone: Backbone, rows: Sequence[Encoded]) -> list[Encoded]:
    """Rows that hold the model to its present chances along their answers, and so teach it nothing."""
    if not rows:
        return []
    lengths = [len(row.targets) for row in rows]
    best, log_chances = (one[:, :HELD_TOKENS].split(lengths) for one in likeliest(backbone, rows))
    return [replace(row, held=own) for row, own in zip(rows, zip(best, log_chances, strict=True), strict=True)]
