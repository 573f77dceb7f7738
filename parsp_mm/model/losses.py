"""The loss at a batch's targets, without ever holding the logits of all of them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, sent

LOGITS_AT_ONCE = 2**25


class Wanted(NamedTuple):
    """For each target, the tokens that are right."""

    tokens: Tensor
    """[targets, choices]"""
    shares: Tensor
    """[targets, choices], which add up to 1."""
    handicaps: Tensor
    """[targets, choices], by which their logits are first lowered."""

    @classmethod
    def only(cls, targets: Tensor, handicaps: Tensor | None = None) -> Self:
        zeros = torch.zeros(len(targets), 1)
        return cls(targets[:, None], zeros + 1, zeros if handicaps is None else handicaps[:, None])


def target_losses(backbone: Backbone, batch: Batch, wanted: Wanted | None = None) -> Tensor:
    """One for each target."""
    positions, size = batch.answer_positions, max(1, LOGITS_AT_ONCE // backbone.head_module.out_features)
    given = [sent(one, backbone.device) for one in wanted or Wanted.only(batch.targets)]
    if len(positions) <= size or backbone.task_heads:
        return _losses(backbone.logits(batch.inputs, positions), *given)
    states: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        states.append(args[0].flatten(0, -2).index_select(0, sent(positions, args[0].device)))

    def of_part(some: Tensor, *own: Tensor) -> Tensor:
        logits, cap = backbone.head_module(some).float() * backbone.logit_scale, backbone.logit_cap
        return _losses(logits if cap is None else cap * torch.tanh(logits / cap), *own)

    with backbone.head_module.register_forward_pre_hook(keep):
        backbone.logits(batch.inputs, positions[:1])
    parts = zip(*(whole.split(size) for whole in (*states, *given)), strict=True)
    return torch.cat([checkpoint(of_part, *part, use_reentrant=False) for part in parts])


def _losses(logits: Tensor, tokens: Tensor, shares: Tensor, handicaps: Tensor) -> Tensor:
    return -(logits.scatter_add(1, tokens, -handicaps).log_softmax(dim=1).gather(1, tokens) * shares).sum(dim=1)


@torch.no_grad()
def answer_losses(backbone: Backbone, rows: Sequence[Encoded]) -> list[float]:
    """Each row's loss, summed over its targets."""
    with backbone.batch(rows) as batch:
        losses = target_losses(backbone, batch).cpu()
    return [float(part.sum()) for part in losses.split([len(row.targets) for row in rows])]


def summed_loss(backbone: Backbone, rows: Sequence[Encoded]) -> float:
    return sum(sum(answer_losses(backbone, [rows[index] for index in group])) for group in backbone.passes(rows))
