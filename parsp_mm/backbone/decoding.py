"""Greedy decoding: by the model's own `generate`, and by a shortcut that gives the same tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from transformers import GenerationConfig

from parsp_mm.backbone.batches import Encoded, pad
from parsp_mm.backbone.packing import TokenTree, tree_attention

if TYPE_CHECKING:
    from parsp_mm.backbone.adapter import Adapter

# A long answer is hardly ever matched to its end, so checking all of it would cost more than it saves.
LONGEST_DRAFT = 16


def greedy_config(adapter: "Adapter") -> GenerationConfig:
    """Without the sampling and the repetition penalty that a checkpoint may ship with."""
    return GenerationConfig(
        do_sample=False,
        bos_token_id=adapter.model.generation_config.bos_token_id,
        eos_token_id=adapter.prompter.stop_tokens,
        pad_token_id=adapter.prompter.filler,
    )


def decode_plainly(adapter: "Adapter", rows: Sequence[Encoded], limit: int) -> list[list[int]]:
    if any(row.medium for row in rows):
        return _decode_by_whole_passes(adapter, rows, limit)
    model = adapter.model
    inputs = pad([row.prompt for row in rows], adapter.prompter.filler, adapter.device, left=True)
    shipped, model.generation_config = model.generation_config, greedy_config(adapter)
    try:
        generated = model.generate(**inputs, max_new_tokens=limit)
    finally:
        model.generation_config = shipped
    answers = []
    for tokens in generated[:, inputs["input_ids"].shape[1] :].tolist():
        stops = [index for index, token in enumerate(tokens) if token in adapter.prompter.stop_tokens]
        answers.append(tokens[: min(stops, default=len(tokens))])
    return answers


def _decode_by_whole_passes(adapter: "Adapter", rows: Sequence[Encoded], limit: int) -> list[list[int]]:
    """`generate` would run the encoder again, and cannot serve every way of feeding a medium."""
    answers: list[list[int]] = [[] for _ in rows]
    going, stops = list(range(len(rows))), adapter.prompter.stop_tokens
    while going:
        so_far = [replace(rows[index], prompt=(*rows[index].prompt, *answers[index]), targets=(0,)) for index in going]
        with adapter.batch(so_far, plain=True) as batch:
            chosen = adapter.logits(batch.inputs, batch.answer_positions).argmax(dim=-1).tolist()
        going = [at for at, token in zip(going, chosen, strict=True) if _accept(answers[at], [token], (), stops, limit)]
    return answers


def decode_from_drafts(adapter: "Adapter", rows: Sequence[Encoded], limit: int) -> list[list[int]]:
    """Use the true answer as a draft: one pass proves a hit, and a miss goes on from where it left the draft."""
    tree = adapter.shared_tree or TokenTree(adapter.device, past={})
    answers: list[list[int]] = [[] for _ in rows]
    drafts = {index: _draft([], [row], limit) for index, row in enumerate(rows)}
    with tree_attention(adapter.config):
        while drafts:
            counts = [len(draft) + 1 for draft in drafts.values()]
            inputs, places = tree.grow([(*rows[i].prompt, *answers[i], *draft) for i, draft in drafts.items()], counts)
            inputs = adapter.embed(inputs, [rows[index] for index in drafts], places)
            wanted = torch.cat([at[-count:] for at, count in zip(places, counts, strict=True)])
            choices = adapter.logits(inputs, wanted).argmax(dim=-1).cpu().split(counts)
            drafts = {
                index: _draft(answers[index], rows, limit)
                for (index, draft), chosen in zip(drafts.items(), choices, strict=True)
                if _accept(answers[index], chosen.tolist(), draft, adapter.prompter.stop_tokens, limit)
            }
    return answers


def _draft(answer: list[int], rows: Sequence[Encoded], limit: int) -> tuple[int, ...]:
    """The rest of a true answer that begins like this one: a wrong label is usually another row's right one."""
    begun = tuple(answer)
    fitting = (row.targets[len(begun) : -1] for row in rows if row.targets[: len(begun)] == begun)
    return next(fitting, ())[: min(LONGEST_DRAFT, limit - len(begun) - 1)]


def _accept(answer: list[int], chosen: list[int], draft: Sequence[int], stops: list[int], limit: int) -> bool:
    """Add the model's choices up to the first that differs from the draft. True if the answer goes on."""
    for token, drafted in zip(chosen, (*draft, None), strict=True):
        if token in stops:
            return False
        answer.append(token)
        if len(answer) == limit:
            return False
        if token != drafted:
            break
    return True
