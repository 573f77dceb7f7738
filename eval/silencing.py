"""The causal test: silence sets of neurons, and see which task's loss rises."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import summed_loss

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


@contextmanager
def silenced(units: Units) -> Iterator[None]:
    def mute(channels: Tensor, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0].masked_fill(channels.to(args[0].device), 0)

    with ExitStack() as hooks:
        for block, chosen in units.items():
            hook = partial(mute, chosen.repeat_interleave(block.unit_width))
            hooks.enter_context(block.output.module.register_forward_pre_hook(hook))
        yield


def causal_test(
    backbone: Backbone, sets: Mapping[str, Units], rows: Mapping[str, Sequence[Encoded]]
) -> list[dict[str, Any]]:
    found = []
    for name, units in progress(list(sets.items()), "silencing"):
        with silenced(units):
            losses = {task: _mean_loss(backbone, some) for task, some in rows.items()}
        found.append({"silenced": name, "neurons": sum(int(mask.sum()) for mask in units.values()), "loss": losses})
    return found


def _mean_loss(backbone: Backbone, rows: Sequence[Encoded]) -> float:
    return summed_loss(backbone, rows) / sum(len(row.targets) for row in rows)
