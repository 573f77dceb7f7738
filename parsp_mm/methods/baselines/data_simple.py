"""DATA's simple form: each matrix weighs its own two branches, by cosines between its input and some keys."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update

MODULE_NAME = "data_branches"
COMPONENTS = ("keys", "attention", "weights")


class _Branches(nn.Module):
    def __init__(self, ranks: tuple[int, int], matrix: Matrix, stored: Mapping[str, Tensor], added: int) -> None:
        super().__init__()
        rank, width = sum(ranks), matrix.columns
        self.low_rank = ranks[0]
        self.down = nn.Parameter(stored["down"].clone() if stored else torch.randn(rank, width) / width**0.5)
        self.up = nn.Parameter(stored["up"].clone() if stored else torch.zeros(matrix.rows, rank))
        new = normalize(torch.randn(added, width)), normalize(torch.randn(added, width)), torch.zeros(added, 2)
        self.new = nn.ParameterDict({f"new_{name}": tensor for name, tensor in zip(COMPONENTS, new, strict=True)})
        for name, tensor in zip(COMPONENTS, new, strict=True):
            self.register_buffer(f"old_{name}", stored.get(name, tensor[:0]))

    def all(self, name: str) -> Tensor:
        return torch.cat([self.get_buffer(f"old_{name}"), self.new[f"new_{name}"]])

    def forward(self, inputs: Tensor) -> Tensor:
        keys, attention, weights = map(self.all, COMPONENTS)
        # The cosine of `inputs * attention` with each key, for each token by itself, so that no row sees another.
        lengths = (inputs.square() @ attention.square().T).clamp(min=1e-12).sqrt()
        scales = 1 + (inputs @ (attention * normalize(keys)).T / lengths) @ weights
        is_high = (torch.arange(len(self.down), device=inputs.device) >= self.low_rank).long()
        added: Tensor = (inputs @ self.down.T * scales[..., is_high]) @ self.up.T
        return added


class SimpleUpdate(Update):
    def __init__(
        self, ranks: tuple[int, int], weight: float, backbone: Backbone, stored: Mapping[str, Tensor], added: int
    ) -> None:
        self._ranks, self._weight, self._stored, self._added = ranks, weight, stored, added
        self._matrices = [matrix for block in backbone.blocks for matrix in block.matrices]
        self._branches: dict[str, _Branches] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        for matrix in self._matrices:
            own = {name: self._stored[f"{matrix.key}/{name}"] for name in ("down", "up", *COMPONENTS) if self._stored}
            branches = _Branches(self._ranks, matrix, own, self._added).to(matrix.weight.parameter.device)
            self._branches[matrix.key] = branches
            matrix.module.add_module(MODULE_NAME, branches)
            undo.callback(delattr, matrix.module, MODULE_NAME)
            undo.enter_context(matrix.module.register_forward_hook(partial(_add, branches)))
        return [parameter for branches in self._branches.values() for parameter in branches.parameters()]

    def penalty(self) -> Tensor:
        grams = [own.all(name) @ own.all(name).T for own in self._branches.values() for name in COMPONENTS[:2]]
        stacked = torch.stack([gram.to(grams[0].device) for gram in grams])
        return self._weight * (stacked - torch.eye(len(grams[0])).to(stacked)).square().mean(dim=(1, 2)).sum()

    def deltas(self) -> dict[str, Delta]:
        return {}

    def kept_apart(self) -> dict[str, Tensor]:
        return {
            f"{key}/{name}": tensor.detach().to("cpu", copy=True)
            for key, own in self._branches.items()
            for name, tensor in {"down": own.down, "up": own.up, **{name: own.all(name) for name in COMPONENTS}}.items()
        }


def _add(branches: _Branches, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    added: Tensor = branches(args[0].float())
    return output + added.to(output.dtype)
