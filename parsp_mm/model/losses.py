"""The loss at a batch's targets, without ever holding the logits of all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, plan_passes, sent

LOGITS_AT_ONCE = 2**25


def target_losses(backbone: Backbone, batch: Batch, handicaps: Tensor | None = None) -> Tensor:
    """One for each target, whose own logit is first lowered by its handicap."""
    positions, size = batch.answer_positions, max(1, LOGITS_AT_ONCE // backbone.head_module.out_features)
    given = [sent(one, backbone.device) for one in (batch.targets, handicaps) if one is not None]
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


def _losses(logits: Tensor, targets: Tensor, handicaps: Tensor | None = None) -> Tensor:
    if handicaps is not None:
        logits = logits.scatter_add(1, targets[:, None], -handicaps[:, None])
    return cross_entropy(logits, targets, reduction="none")


@torch.no_grad()
def answer_losses(backbone: Backbone, rows: Sequence[Encoded]) -> list[float]:
    """Each row's loss, summed over its targets."""
    with backbone.batch(rows) as batch:
        losses = target_losses(backbone, batch).cpu()
    return [float(part.sum()) for part in losses.split([len(row.targets) for row in rows])]


def summed_loss(backbone: Backbone, rows: Sequence[Encoded]) -> float:
    return sum(sum(answer_losses(backbone, [rows[index] for index in group])) for group in plan_passes(rows))
