"""Teach some heads to look inside the box that an answer names. A box's few tokens do not show a model where to look.

And give it credit for a digit that is nearly right. Both are for training alone: the model gains no part.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from parsp_mm.data.media.boxes import Centred
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, sent
from parsp_mm.model.losses import Wanted
from parsp_mm.protection.region import looking_heads

DIGIT_SPREAD = 0.7


def with_spread_digits(backbone: Backbone, batch: Batch, wanted: Wanted) -> Wanted:
    """The target of a box's digit becomes a bell curve around it, which owes no margin."""
    in_box = torch.tensor([bool(row.focus) for row in batch.rows for _ in row.targets])
    if not (in_box.any() and isinstance(backbone.grounding, Centred)):
        return wanted
    digits = torch.tensor([backbone.prompter.tokenizer.convert_tokens_to_ids(str(digit)) or 0 for digit in range(10)])
    at, value = ((wanted.tokens == digits) & in_box[:, None]).nonzero().T
    tokens = wanted.tokens.repeat(1, len(digits))
    shares, handicaps = (pad(one, (0, len(digits) - 1)) for one in (wanted.shares, wanted.handicaps))
    tokens[at], handicaps[at] = digits, 0
    shares[at] = (-((torch.arange(10) - value[:, None]) ** 2) / (2 * DIGIT_SPREAD**2)).softmax(dim=1)
    return Wanted(tokens, shares, handicaps)


def watch(backbone: Backbone, batch: Batch) -> bool:
    """Before the pass. Whether `looking_loss` can follow it."""
    if "regrouping" not in batch.inputs or not any(row.focus for row in batch.rows):
        return False
    batch.inputs["regrouping"].watched.update({block.layer: None for block in looking_heads(backbone)})
    return bool(batch.inputs["regrouping"].watched)


def looking_loss(backbone: Backbone, batch: Batch) -> Tensor:
    """Summed over the targets: the heads' mean cross-entropy between the row's focus and their attention."""
    watched, losses = batch.inputs["regrouping"].watched, []
    for block, heads in looking_heads(backbone).items():
        queries, keys = watched.pop(block.layer)
        shared = [head * len(keys) // len(queries) for head in heads]
        for row, places in zip(batch.rows, batch.positions, strict=True):
            if row.focus:
                asking, seen = (sent(one, keys.device) for one in (places[row.predicting], places[: len(row.prompt)]))
                logits = queries[heads][:, asking].float() @ keys[shared][:, seen].float().mT
                inside = logits.float().log_softmax(dim=-1)[..., list(row.media[0].places)]
                loss = -(inside * sent(torch.tensor(row.focus), keys.device)).sum() / len(heads)
                losses.append(loss.to(backbone.device))
    return torch.stack(losses).sum() / len(looking_heads(backbone))
