"""What the probe measures of each unit on each row: how much it helps the answer, and how strongly it fires."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from parsp_mm.console import progress
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.model.blocks import Block
from parsp_mm.protection.attribution import Attribution, scored_targets

Positions = Literal["answer", "media", "prompt"]
ROWS_PER_GRADIENT = 8


def at_answers(
    backbone: Backbone, blocks: Sequence[Block], rows: Sequence[Encoded], count: int, *, exact: bool
) -> dict[str, Tensor]:
    """`score/<block>` and `activation/<block>`, each [rows, units]."""
    attribution, found = Attribution.measure(backbone, rows, count, blocks), {}
    for block in progress(blocks, "scoring layers"):
        found[f"score/{block.key}"] = attribution.by_row(block, exact=exact)
        activations, owners = attribution.activations.inputs[block.output.module], attribution.owners.cpu()
        found[f"activation/{block.key}"] = torch.stack([_peak(activations[owners == at]) for at in range(len(rows))])
    return found


def at_inputs(
    backbone: Backbone, blocks: Sequence[Block], rows: Sequence[Encoded], count: int, positions: Positions
) -> dict[str, Tensor]:
    """As `at_answers`. These positions reach the answer only through later layers, so the lens cannot read them.

    The score is the activation times the gradient of the answer's log-probability.
    """
    wanted, targets, found = _places(rows, positions), scored_targets(rows, count), dict[str, list[Tensor]]()
    seen: dict[Block, Tensor] = {}

    def keep(block: Block, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        seen[block] = args[0] if args[0].requires_grad else args[0].detach().requires_grad_()
        return seen[block]

    for start in progress(range(0, len(rows), ROWS_PER_GRADIENT), "attributing"):
        own = range(len(rows))[start : start + ROWS_PER_GRADIENT]
        # Plain, since rows that shared a position would add up their gradients there.
        with ExitStack() as hooks, torch.enable_grad(), backbone.batch([rows[at] for at in own], plain=True) as batch:
            for block in blocks:
                hooks.enter_context(block.output.module.register_forward_pre_hook(partial(keep, block)))
            asked = batch.locate([[rows[at].predicting[one] for one in targets[at]] for at in own])
            chances = backbone.logits(batch.inputs, asked).log_softmax(dim=1)
            true = chances[range(len(asked)), [rows[at].targets[one] for at in own for one in targets[at]]]
            gradients = torch.autograd.grad(true.sum(), [seen[block] for block in blocks])
        for block, gradient in zip(blocks, gradients, strict=True):
            activations, slopes = (one.detach().flatten(0, -2).float().cpu() for one in (seen[block], gradient))
            for at, places in zip(own, batch.positions, strict=True):
                read = places[wanted[at]]
                score = (activations[read] * slopes[read]).sum(dim=0).view(block.units, -1).sum(dim=1)
                found.setdefault(f"score/{block.key}", []).append(score / len(targets[at]))
                found.setdefault(f"activation/{block.key}", []).append(_peak(activations[read]))
    return {key: torch.stack(some) for key, some in found.items()}


def _peak(activations: Tensor) -> Tensor:
    """Of either sign, since a gated neuron has both."""
    return activations.gather(0, activations.abs().argmax(dim=0, keepdim=True))[0]


def _places(rows: Sequence[Encoded], positions: Positions) -> list[list[int]]:
    """A prompt's own are those between what all rows begin and end with. They stand in for a medium that is missing."""
    start, end = (common_start(row.prompt[::way] for row in rows) for way in (1, -1))
    found = []
    for row in rows:
        media = [place for span in row.media for place in span.places]
        own = [at for at in range(start, len(row.prompt) - end) if row.prompt[at] >= 0]
        found.append(media if media and positions == "media" else own)
    require(any(found), "its rows have no words of their own; use positions: media or answer")
    return [some or [len(row.prompt) - 1] for some, row in zip(found, rows, strict=True)]
