"""Turn some of a model's units up, down or off for a while."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Block
from parsp_mm.model.experts import SideBySide

Neurons = Mapping[int, Sequence[int]] | Mapping[str, Sequence[int]]
"""Their numbers, by layer. Both count from 0."""


def located(backbone: Backbone, neurons: Neurons) -> dict[Block, list[int]]:
    blocks, found = {str(block.layer): block for block in backbone.blocks if block.kind == "ffn"}, {}
    for layer, numbers in neurons.items():
        require(str(layer) in blocks, f"the model has no neurons in layer {layer}")
        block, own = blocks[str(layer)], sorted(set(map(int, numbers)))
        require(all(0 <= one < block.units for one in own), f"layer {layer} has the neurons 0 to {block.units - 1}")
        found[block] = own
    return {block: own for block, own in found.items() if own}


@contextmanager
def scaled_units(units: Mapping[Block, Sequence[int]], factor: float) -> Iterator[None]:
    def scale(factors: Tensor, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0] * factors.to(args[0]), *args[1:]

    with ExitStack() as hooks:
        for block, chosen in units.items():
            require(not isinstance(block.output.weight, SideBySide), "the neurons of routed experts cannot be scaled")
            factors = torch.ones(block.output.columns).index_fill(0, block.columns_of(chosen), factor)
            hooks.enter_context(block.output.module.register_forward_pre_hook(partial(scale, factors)))
        yield
