"""The causal test: silence sets of neurons, and see which task's loss rises."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import summed_loss
from parsp_mm.model.scaling import scaled_units

Units = Mapping[Block, Tensor]
"""True for the units of each block that are meant."""


def sets_to_silence(tops: Mapping[str, Units], generator: torch.Generator) -> dict[str, Units]:
    """Own: in one task's top set alone. Shared: in several. Random: in each layer as many as the largest own set."""
    blocks = list(next(iter(tops.values())))
    votes = {block: torch.stack([top[block] for top in tops.values()]).sum(dim=0) for block in blocks}
    own = {f"own: {name}": {block: top[block] & (votes[block] == 1) for block in blocks} for name, top in tops.items()}
    sizes = {block: max(int(units[block].sum()) for units in own.values()) for block in blocks}
    return {
        "nothing": {},
        **own,
        "shared": {block: votes[block] > 1 for block in blocks},
        "random": {block: torch.randperm(block.units, generator=generator) < sizes[block] for block in blocks},
    }


def causal_test(
    backbone: Backbone, sets: Mapping[str, Units], rows: Mapping[str, Sequence[Encoded]]
) -> list[dict[str, Any]]:
    found = []
    for name, units in progress(list(sets.items()), "silencing"):
        with scaled_units({block: chosen.nonzero().flatten().tolist() for block, chosen in units.items()}, 0.0):
            losses = {task: _mean_loss(backbone, some) for task, some in rows.items()}
        found.append({"silenced": name, "neurons": sum(int(mask.sum()) for mask in units.values()), "loss": losses})
    return found


def _mean_loss(backbone: Backbone, rows: Sequence[Encoded]) -> float:
    return summed_loss(backbone, rows) / sum(len(row.targets) for row in rows)
