"""Teach some heads to look at what an answer says of a picture. Its tokens alone do not show a model where to look.

And give it credit for a digit that is nearly right. Both are for training alone: the model gains no part.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from parsp_mm.data.media.boxes import Centred
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, sent
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import log_chances

from .maps import bell, digit_tokens, map_losses, map_targets
from .matching import matching_loss
from .taught_heads import looking_heads, matching_heads

DIGIT_SPREAD = 0.7


def graded_losses(backbone: Backbone, batch: Batch, handicaps: Tensor) -> Tensor:
    """One for each target. The digit of a place is judged by how near it comes, and owes no margin."""
    targets, digits = batch.targets[:, None], torch.tensor(digit_tokens(backbone))
    in_box = torch.tensor([bool(row.focus) for row in batch.rows for _ in row.targets])
    in_box &= isinstance(backbone.grounding, Centred)
    in_map = torch.tensor([is_in for row in batch.rows for is_in in _in_map(backbone, row)])
    owed = pad((handicaps * ~((in_box | in_map) & torch.isin(batch.targets, digits)))[:, None], (0, len(digits)))
    chances = log_chances(backbone, batch, torch.cat([targets, digits.expand(len(targets), -1)], dim=1), owed)
    losses, of_digits = -chances[:, 0], chances[:, 1:]
    at, value = (sent(one, losses.device) for one in ((targets == digits) & in_box[:, None]).nonzero().T)
    losses = losses.index_copy(0, at, -(of_digits[at] * bell(value, DIGIT_SPREAD).exp()).sum(dim=1))
    if not in_map.any():
        return losses
    coverage = sent(torch.tensor([row.focus for row in batch.rows if map_targets(backbone, row)]), losses.device)
    at = sent(in_map.nonzero().flatten(), losses.device)
    return losses.index_copy(0, at, map_losses(of_digits[at].view(*coverage.shape, -1), coverage).flatten())


def _in_map(backbone: Backbone, row: Encoded) -> list[bool]:
    inside = set(map_targets(backbone, row))
    return [at in inside for at in range(len(row.targets))]


def watch(backbone: Backbone, batch: Batch) -> bool:
    """Before the pass. Whether `looking_loss` can follow it."""
    if "regrouping" not in batch.inputs or not any(row.focus for row in batch.rows):
        return False
    taught = looking_heads(backbone) | matching_heads(backbone)
    batch.inputs["regrouping"].watched.update({block.layer: None for block in taught})
    return bool(batch.inputs["regrouping"].watched)


def looking_loss(backbone: Backbone, batch: Batch) -> Tensor:
    """Summed over the targets: the heads' mean cross-entropy between where they should look and their attention."""
    losses = [torch.zeros((), device=backbone.device)]
    lessons = [(at, *_lesson(backbone, row)) for row, at in zip(batch.rows, batch.positions, strict=True) if row.focus]
    looking, matching = (_that_ran(batch, taught(backbone)) for taught in (looking_heads, matching_heads))
    for block, heads in looking.items():
        queries, keys = _watched(batch, block, heads)
        device = keys.device
        for places, asking, wanted, hidden in lessons:
            seen = sent(places[: wanted.shape[1]], device)
            logits = queries[:, sent(places[asking], device)] @ keys[:, seen].mT
            attention = logits.masked_fill(sent(hidden, device), torch.finfo(logits.dtype).min).log_softmax(dim=-1)
            losses.append(-(attention * sent(wanted, device)).sum().to(backbone.device) / len(heads))
    loss = torch.stack(losses).sum() / len(looking_heads(backbone))
    for block, heads in matching.items():
        loss = loss + matching_loss(backbone, batch, *_watched(batch, block, heads)).to(loss.device)
    return loss


def _that_ran(batch: Batch, taught: dict[Block, list[int]]) -> dict[Block, list[int]]:
    """Layers below all that trains are skipped, and have nothing to learn."""
    watched = batch.inputs["regrouping"].watched
    return {block: heads for block, heads in taught.items() if watched[block.layer] is not None}


def _watched(batch: Batch, block: Block, heads: list[int]) -> tuple[Tensor, Tensor]:
    """Each head's queries and keys."""
    queries, keys = batch.inputs["regrouping"].watched.pop(block.layer)
    return queries[heads].float(), keys[[head * len(keys) // len(queries) for head in heads]].float()


def _lesson(backbone: Backbone, row: Encoded) -> tuple[Tensor, Tensor, Tensor]:
    """The positions that are taught, their shares of attention for the row's first positions, and which are unseen."""
    asking, picture = torch.tensor(row.predicting), list(row.media[0].places)
    if digits := map_targets(backbone, row):
        # One step past the picture, a head sees that the map is at its end.
        asking, aims = asking[[*digits, digits[-1] + 1]], torch.tensor([*picture, picture[-1] + 1])
        positions = torch.arange(row.length)
        return asking, (positions == aims[:, None]).float(), positions > asking[:, None]
    wanted = torch.zeros(len(asking), len(row.prompt))
    wanted[:, picture] = torch.tensor(row.focus) / sum(row.focus)
    return asking, wanted, torch.zeros_like(wanted, dtype=torch.bool)
