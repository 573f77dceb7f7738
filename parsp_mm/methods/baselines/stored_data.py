"""Answer with the branches that DATA's first form stored. They stay frozen, and later tasks learn beside them."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.model.backbone import Backbone

FIRST = "first form/"
PARTS = ("down", "up", "keys", "attention", "weights")


def first_form(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its tensors, and the others. It had no groups of layers."""
    if "group 0" not in stored:
        return {FIRST + name: tensor for name, tensor in stored.items()}, {}
    first = {name: tensor for name, tensor in stored.items() if name.startswith(FIRST)}
    return first, {name: tensor for name, tensor in stored.items() if name not in first}


def attach_first_form(undo: ExitStack, backbone: Backbone, stored: Mapping[str, Tensor], low_rank: int) -> None:
    for matrix in (matrix for block in backbone.blocks for matrix in block.matrices) if stored else ():
        parts = [stored[f"{FIRST}{matrix.key}/{name}"].to(matrix.weight.parameter.device) for name in PARTS]
        undo.enter_context(matrix.module.register_forward_hook(partial(_add, parts, low_rank)))


def _add(parts: list[Tensor], low_rank: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    (down, up, keys, attention, weights), inputs = parts, args[0].float()
    lengths = (inputs.square() @ attention.square().T).clamp(min=1e-12).sqrt()
    scales = 1 + (inputs @ (attention * normalize(keys)).T / lengths) @ weights
    is_high = (torch.arange(len(down), device=inputs.device) >= low_rank).long()
    return output + ((inputs @ down.T * scales[..., is_high]) @ up.T).to(output.dtype)
