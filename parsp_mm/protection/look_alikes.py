"""Requests that begin as a task's do but are about something else, and that must be answered as before."""

import re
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
REQUEST_TOKENS, ANSWER_TOKENS = 12, 16
REQUESTS, HELD_TOKENS = 128, 16


def written_requests(backbone: Backbone, openings: Sequence[str], count: int, seed: int) -> list[tuple[str, Encoded]]:
    """The model finishes each opening as a question of general knowledge."""
    prompter, begun = backbone.prompter, list(islice(cycle(openings), count))
    prompts = [prompter.tokens(QUIZ + opening) for opening in begun]
    if not prompts or max(map(len, prompts)) + REQUEST_TOKENS > backbone.context:
        return []
    endings = continued(backbone, prompts, REQUEST_TOKENS, torch.Generator().manual_seed(seed))
    texts = [prompter.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in endings]
    texts = [opening + re.split(r"[?\n]", text)[0].rstrip() + "?" for opening, text in zip(begun, texts, strict=True)]
    return [
        (one.prompt, row) for one, row in fitting(backbone, list(map(Example, dict.fromkeys(texts))), ANSWER_TOKENS)
    ]


def look_alikes(backbone: Backbone, openings: Sequence[str], rows: Sequence[Encoded], seed: int) -> list[Encoded]:
    taught = {row.prompt for row in rows}
    prompts = [row.prompt for _, row in written_requests(backbone, openings, REQUESTS, seed)]
    return answered_as_now(backbone, [prompt for prompt in prompts if prompt not in taught], ANSWER_TOKENS)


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
