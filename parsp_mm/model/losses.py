"""The loss at a batch's targets, without ever holding the logits of all of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, sent

LOGITS_AT_ONCE = 2**25

Loss = Callable[[Backbone, Batch], Tensor]
"""A batch's loss, summed over its targets."""


def target_losses(backbone: Backbone, batch: Batch, handicaps: Tensor | None = None) -> Tensor:
    """One for each target, whose logit is first lowered by its handicap."""
    targets = batch.targets[:, None]
    owed = torch.zeros(targets.shape) if handicaps is None else handicaps[:, None]
    return -log_chances(backbone, batch, targets, owed)[:, 0]


def log_chances(backbone: Backbone, batch: Batch, tokens: Tensor, handicaps: Tensor) -> Tensor:
    """Of some tokens in each target's place, with their logits lowered by the handicaps. All are [targets, tokens]."""
    positions, size = batch.answer_positions, max(1, LOGITS_AT_ONCE // backbone.head_module.out_features)
    given = [sent(one, backbone.device) for one in (tokens, handicaps)]
    if len(positions) <= size or backbone.task_heads:
        return _log_chances(backbone.logits(batch.inputs, positions), *given)
    states: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        states.append(args[0].flatten(0, -2).index_select(0, sent(positions, args[0].device)))

    def of_part(some: Tensor, *own: Tensor) -> Tensor:
        logits, cap = backbone.head_module(some).float() * backbone.logit_scale, backbone.logit_cap
        return _log_chances(logits if cap is None else cap * torch.tanh(logits / cap), *own)

    with backbone.head_module.register_forward_pre_hook(keep):
        backbone.logits(batch.inputs, positions[:1])
    parts = zip(*(whole.split(size) for whole in (*states, *given)), strict=True)
    return torch.cat([checkpoint(of_part, *part, use_reentrant=False) for part in parts])


def _log_chances(logits: Tensor, tokens: Tensor, handicaps: Tensor) -> Tensor:
    return logits.scatter_add(1, tokens, -handicaps).log_softmax(dim=1).gather(1, tokens)


@torch.no_grad()
def answer_losses(backbone: Backbone, rows: Sequence[Encoded]) -> list[float]:
    """Each row's loss, summed over its targets."""
    with backbone.batch(rows) as batch:
        losses = target_losses(backbone, batch).cpu()
    return [float(part.sum()) for part in losses.split([len(row.targets) for row in rows])]


@torch.no_grad()
def answered(backbone: Backbone, rows: Sequence[Encoded]) -> Tensor:
    """For each row, whether greedy decoding gives its targets."""
    found = torch.zeros(len(rows), dtype=torch.bool)
    for group in backbone.passes(rows):
        with backbone.batch([rows[index] for index in group]) as batch:
            hits = backbone.logits(batch.inputs, batch.answer_positions).argmax(dim=1).cpu() == batch.targets
        found[group] = torch.stack([own.all() for own in hits.split([len(row.targets) for row in batch.rows])])
    return found


@torch.no_grad()
def summed_loss(backbone: Backbone, rows: Sequence[Encoded], loss: Loss | None = None) -> float:
    """By default the cross-entropy."""
    total = 0.0
    for group in backbone.passes(rows):
        with backbone.batch([rows[index] for index in group]) as batch:
            total += float(loss(backbone, batch) if loss else target_losses(backbone, batch).sum())
    return total
