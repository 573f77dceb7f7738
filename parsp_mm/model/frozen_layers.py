"""The layers below all that trains give the answers the same states in every epoch, so they run only once."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from itertools import takewhile

import torch
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.prompt_passes import most_bytes
from parsp_mm.model.tracing import Reached

# Of the logits' norm. It allows for bf16.
TOLERANCE = 0.02


@torch.no_grad()
def above_frozen_layers(backbone: Backbone, kept: KeptPrompts | None, rows: Sequence[Encoded]) -> KeptPrompts | None:
    """The same prompts, with which a pass over these rows' answers skips those layers, if the model allows it."""
    layers = (layout.layer for layout in backbone.layouts[:-1])
    frozen = list(takewhile(lambda layer: not any(one.requires_grad for one in layer.parameters()), layers))
    rows = [row for row in dict.fromkeys(rows) if kept and kept.holds([row])]
    size = sum(row.answer_length for row in rows) * backbone.head_module.in_features * backbone.dtype.itemsize
    if not (kept and rows and frozen) or ranks.is_sharded() or size > most_bytes(backbone.device):
        return kept
    above = copy(kept)
    above.frozen_layers, above.frozen_states = frozen, {}
    with backbone.evaluating(), backbone.mixing_types(), backbone.keeping(kept):
        try:
            for group in progress(backbone.passes(rows), "running the frozen layers"):
                above.frozen_states |= _states_after(backbone, frozen[-1], [rows[at] for at in group])
            shortest = min(rows, key=lambda row: row.answer_length)
            found, expected = (_logits(backbone, one, shortest) for one in (above, kept))
        except torch.OutOfMemoryError:
            raise
        # Some layers hand on more than one tensor, or keys that later ones share.
        except (RuntimeError, TypeError, ValueError, KeyError, IndexError, AttributeError):
            return kept
    return above if torch.dist(found, expected) <= TOLERANCE * expected.norm() else kept


def _states_after(backbone: Backbone, layer: nn.Module, rows: Sequence[Encoded]) -> dict[Encoded, Tensor]:
    found: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> None:
        found.extend(output.squeeze(0).split([row.answer_length for row in rows]))
        raise Reached

    with backbone.batch(rows) as batch, layer.register_forward_hook(keep), suppress(Reached):
        backbone.logits(batch.inputs, batch.answer_positions)
    return dict(zip(rows, found, strict=True))


def _logits(backbone: Backbone, kept: KeptPrompts, row: Encoded) -> Tensor:
    with backbone.keeping(kept), backbone.batch([row]) as batch:
        return backbone.logits(batch.inputs, batch.answer_positions[:1])
