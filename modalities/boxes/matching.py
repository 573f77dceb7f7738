"""Teach some heads which of a picture's tokens show what the phrase names.

From a map's digits alone, a model learns to mark the most striking object, whatever it is asked for. So in these heads
a token inside the box is to attend to the phrase, and neither to another row's phrase nor from outside the box.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, sent

from .maps import map_targets

OTHER_PHRASES_WEIGHT = 0.5


def matching_loss(backbone: Backbone, batch: Batch, queries: Tensor, keys: Tensor) -> Tensor:
    """Summed over the cells of the batch's maps, given the heads' [heads, positions, width]."""
    mapped = [(row, at) for row, at in zip(batch.rows, batch.positions, strict=True) if map_targets(backbone, row)]
    # A phrase's last token has read all of it.
    ends = {row.tokens[: row.media[0].start]: int(at[row.media[0].start - 1]) for row, at in mapped}
    device, loss = keys.device, keys.new_zeros(())
    of_phrases = keys[:, sent(torch.tensor(list(ends.values()), dtype=torch.long), device)]
    for row, at in mapped:
        span, coverage = row.media[0], sent(torch.tensor(row.focus), device)
        picture, positions = torch.tensor(span.places), torch.arange(span.places[-1] + 1)
        asked = queries[:, sent(at[picture], device)]
        logits = asked @ keys[:, sent(at[positions], device)].mT
        hidden = sent((positions > picture[:, None]) | (positions == span.start - 1), device)
        rest = logits.masked_fill(hidden, torch.finfo(logits.dtype).min).logsumexp(dim=-1)
        odds = logits[..., span.start - 1] - rest
        loss = loss + binary_cross_entropy_with_logits(odds, coverage.expand_as(odds), reduction="sum")
        if len(ends) > 1:
            is_other = sent(torch.tensor([phrase != row.tokens[: span.start] for phrase in ends]), device)
            mistaken = (softplus(asked @ of_phrases.mT - rest[..., None]) * is_other).sum(dim=-1) / (len(ends) - 1)
            loss = loss + OTHER_PHRASES_WEIGHT * (coverage * mistaken).sum()
    return loss / len(queries)
