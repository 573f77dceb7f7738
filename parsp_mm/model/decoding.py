"""Greedy decoding: by the model's own `generate`, and by a shortcut that gives the same tokens."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, islice

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, pad
from parsp_mm.model.classifier_backbone import ClassifierBackbone
from parsp_mm.model.packing import TokenTree, tree_attention
from parsp_mm.model.past import Past
from parsp_mm.model.prompts import Prompter

# A long answer is hardly ever matched to its end, so checking all of it would cost more than it saves.
LONGEST_DRAFT = 16
REJOINING = 3
ENDING = 48
"""Tokens of a prompt, enough for whatever opens or closes a thought."""


class Decoded(list[int]):
    """An answer's tokens."""

    log_probability = 0.0
    """Of all of them and of the token that ended them, if they were chosen greedily."""
    has_ended = False


def answer(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[str]:
    """Each row's greedy answer to its prompt, of at most `limit` tokens after any reasoning."""
    return [text for text, _ in answer_with_confidence(backbone, rows, limit)]


@torch.no_grad()
def answer_with_confidence(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[tuple[str, float]]:
    """As `answer`, with the model's probability of each whole answer."""
    if isinstance(backbone, ClassifierBackbone):
        return backbone.classify(rows)
    written = with_reasoning(backbone, rows, decode_greedily(backbone, rows, limit), limit)
    return [(backbone.prompter.decode(one), math.exp(one.log_probability)) for one in written]


@torch.no_grad()
def decode_greedily(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[Decoded]:
    longest = max(len(row.prompt) for row in rows)
    if longest + limit - 1 > backbone.context:
        if len({len(row.prompt) for row in rows}) > 1:
            return [one for row in rows for one in decode_greedily(backbone, [row], limit)]
        limit = backbone.context - longest + 1
    is_long = limit >= backbone.prompter.limit and not any(row.media for row in rows)
    decode = decode_from_drafts if backbone.can_share(longest + limit, rows) and not is_long else decode_plainly
    return decode(backbone, rows, limit)


def with_reasoning(
    backbone: Backbone, rows: Sequence[Encoded], begun: Sequence[Decoded], limit: int, room: int | None = None
) -> list[Decoded]:
    """Where `limit` cut reasoning short, the answers again. It gets `room`, or as many tokens as a row."""
    written, prompter = list(begun), backbone.prompter
    if not (thoughts := prompter.thoughts):
        return written

    def thought_length(tokens: list[int]) -> int:
        return thought_end(prompter, tokens) + len(prompter.tokens(thoughts.closing))

    def again(places: list[int], most: int) -> None:
        found = decode_greedily(backbone, [rows[at] for at in places], most) if places else []
        for at, tokens in zip(places, found, strict=True):
            written[at] = tokens

    cut = [at for at, tokens in enumerate(written) if not tokens.has_ended]
    undecided = [at for at in cut if not thoughts.is_prompted and thoughts.may_begin(prompter.decode(written[at]))]
    again(undecided, limit + len(prompter.tokens(thoughts.opening)))
    texts = {at: prompter.decode(written[at]) for at in cut}
    reasoning = [at for at in cut if thoughts.has_begun(prompt_ending(backbone, rows[at]), texts[at])]
    closed = [at for at in reasoning if thoughts.end in texts[at]]
    again(closed, limit + max((thought_length(written[at]) for at in closed), default=0))
    again([at for at in reasoning if at not in closed], limit + (room or prompter.limit))
    for at in cut:
        if at in reasoning and not room and thoughts.end not in prompter.decode(written[at]) and prompter.template:
            prompter.template.say(
                f"Some reasoning did not end in {prompter.limit} tokens, and has no answer. Raise max_tokens."
            )
        del written[at][limit + (thought_length(written[at]) if at in reasoning else 0) :]
    return written


def thought_end(prompter: Prompter, tokens: list[int]) -> int:
    """How many tokens the reasoning takes, with the tag that ends it. One more than there are, if it has not ended."""
    assert prompter.thoughts
    tag = prompter.thoughts.end
    return bisect_left(range(len(tokens) + 1), True, key=lambda at: tag in prompter.decode(tokens[:at]))


def prompt_ending(backbone: Backbone, row: Encoded) -> str:
    return backbone.prompter.decode([token for token in row.prompt[-ENDING:] if token >= 0])


def decode_plainly(backbone: Backbone, rows: Sequence[Encoded], limit: int, *, sample: bool = False) -> list[Decoded]:
    if any(row.media for row in rows) or not backbone.prompts_are_causal:
        return _decode_by_whole_passes(backbone, rows, limit)
    model = backbone.model
    inputs = pad([row.prompt for row in rows], backbone.prompter.filler, backbone.device, left=True)
    steps: list[Tensor] = []

    def note(_: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits.log_softmax(dim=-1).amax(dim=-1))
        return logits

    shipped, model.generation_config = model.generation_config, backbone.greedy_config
    try:
        with backbone.computing():
            generated = model.generate(
                **inputs, max_new_tokens=limit, do_sample=sample, logits_processor=LogitsProcessorList([note])
            )
    finally:
        model.generation_config = shipped
    answers = []
    written = generated[:, inputs["input_ids"].shape[1] :].tolist()
    for tokens, chances in zip(written, torch.stack(steps, dim=1).tolist(), strict=True):
        answers.append(Decoded())
        _accept(
            answers[-1], list(zip(tokens, chances, strict=False)), tokens[:-1], backbone.prompter.stop_tokens, limit
        )
    return answers


def _decode_by_whole_passes(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[Decoded]:
    """`generate` would run the encoder again, and cannot serve every way of feeding a medium."""
    answers = [Decoded() for _ in rows]
    going, stops = list(range(len(rows))), backbone.prompter.stop_tokens
    while going:
        so_far = [rows[index].continued(answers[index]) for index in going]
        with backbone.batch(so_far, plain=True) as batch:
            chosen = _likeliest(backbone.logits(batch.inputs, batch.answer_positions))
        going = [at for at, one in zip(going, chosen, strict=True) if _accept(answers[at], [one], (), stops, limit)]
    return answers


def decode_from_drafts(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[Decoded]:
    """Use the true answer as a draft: one pass proves a hit, and a miss goes on from where it left the draft."""
    tree = backbone.shared_tree or TokenTree(backbone.device, Past())
    answers = [Decoded() for _ in rows]
    drafts = {index: _draft([], row, (), limit) for index, row in enumerate(rows)}
    with backbone.computing(), tree_attention(backbone.config):
        while drafts:
            counts = [len(draft) + 1 for draft in drafts.values()]
            inputs, places = tree.grow([(*rows[i].prompt, *answers[i], *draft) for i, draft in drafts.items()], counts)
            inputs = backbone.embed(inputs, [rows[index] for index in drafts], places)
            wanted = torch.cat([at[-count:] for at, count in zip(places, counts, strict=True)])
            choices = iter(_likeliest(backbone.logits(inputs, wanted)))
            drafts = {
                index: _draft(answers[index], rows[index], rows, limit)
                for (index, draft), count in zip(drafts.items(), counts, strict=True)
                if _accept(answers[index], list(islice(choices, count)), draft, backbone.prompter.stop_tokens, limit)
            }
    return answers


def _draft(so_far: list[int], row: Encoded, others: Sequence[Encoded], limit: int) -> tuple[int, ...]:
    """The rest of a true answer that begins like this one: a wrong label is usually another row's right one.

    Or else what follows its last tokens in the row's own answer, which a long miss often comes back to.
    """
    begun, last = tuple(so_far), tuple(so_far[-REJOINING:])
    fitting = (one.targets[len(begun) : -1] for one in (row, *others) if one.targets[: len(begun)] == begun)
    # The digits of a place recur by chance.
    ends = () if row.focus else range(REJOINING, len(row.targets))
    rejoined = (row.targets[end:-1] for end in ends if row.targets[end - REJOINING : end] == last)
    return next(chain(fitting, rejoined), ())[: min(LONGEST_DRAFT, limit - len(begun) - 1)]


def _likeliest(logits: Tensor) -> list[tuple[int, float]]:
    """For each position, the token and its log-probability."""
    best, tokens = logits.max(dim=-1)
    return list(zip(tokens.tolist(), (best - logits.logsumexp(dim=-1)).tolist(), strict=True))


def _accept(
    so_far: Decoded, chosen: list[tuple[int, float]], draft: Sequence[int], stops: list[int], limit: int
) -> bool:
    """Add the model's choices up to the first that differs from the draft. True if the answer goes on."""
    for (token, log_probability), drafted in zip(chosen, (*draft, None), strict=True):
        so_far.log_probability += log_probability
        if token in stops:
            so_far.has_ended = True
            return False
        so_far.append(token)
        if len(so_far) == limit:
            return False
        if token != drafted:
            break
    return True
