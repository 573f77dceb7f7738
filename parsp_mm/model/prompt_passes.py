"""Run rows' prompts once for a whole task."""

from collections.abc import Sequence

import torch

from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.packing import tree_attention
from parsp_mm.model.room import capacity
from parsp_mm.model.tracing import ending_before

MOST_BYTES = 2**32
# A large GPU gives more. It is a share of all its memory, so that what else runs on it changes no result.
DEVICE_SHARE = 0.25


def most_bytes(device: torch.device) -> float:
    return max(MOST_BYTES, capacity(device) * DEVICE_SHARE)


def kept_bytes(backbone: Backbone, rows: Sequence[Encoded]) -> int:
    heads = [block.unit_width for block in backbone.blocks if block.kind == "attention"]
    width = 2 * sum(heads) * int(backbone.kv_heads) * backbone.dtype.itemsize
    return width * _kept_tokens(rows)


def _kept_tokens(rows: Sequence[Encoded]) -> int:
    """At most."""
    shared = common_start(row.prompt for row in rows)
    return shared + sum(len(prompt) - shared for prompt in {row.prompt for row in rows})


def describing_layer(backbone: Backbone) -> int:
    """The one whose inputs say best what a prompt is about."""
    return 2 * len(backbone.layouts) // 3


@torch.no_grad()
def keep_prompts(backbone: Backbone, rows: Sequence[Encoded], kept: KeptPrompts | None = None) -> KeptPrompts:
    """It keeps none where the model cannot run rows as a tree, or where they would not fit."""
    kept = kept or KeptPrompts(backbone.device)
    # A document has no prompt, and a medium's tokens cannot be divided between passes.
    rows = [row for row in dict.fromkeys(rows) if len(row.prompt) > 1 and row.prompt[-1] >= 0]
    can_keep = rows and not backbone.encoder_blocks and backbone.can_share(max(row.length for row in rows), rows)
    if not can_keep or kept_bytes(backbone, rows) > most_bytes(backbone.device):
        return kept
    kept.past.reserve(_kept_tokens(rows))
    noting = backbone.layouts[describing_layer(backbone)].layer.register_forward_pre_hook(kept.note_states)
    # Nothing after the last layer's keys is needed.
    last = [block.output.module for block in backbone.layouts[-1].blocks if block.kind == "attention"]
    with noting, backbone.computing(), backbone.evaluating(), tree_attention(backbone.config):
        for group in progress(backbone.passes(rows), "reading the prompts"):
            some = [rows[at].up_to(1) for at in group]
            inputs, places = kept.grow(some)
            with ending_before(last):
                backbone.logits(backbone.embed(inputs, some, places), torch.zeros(1, dtype=torch.long))
    return kept
