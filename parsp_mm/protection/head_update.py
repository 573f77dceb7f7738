"""Train a classifier's heads beside whatever a method does to the layers below them."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from parsp_mm.model.batches import Encoded
from parsp_mm.model.task_heads import TaskHeads
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.layers import PARAMETER_NAME
from parsp_mm.protection.updates import Backward, Update


class WithHeads(Update):
    """The heads before `first` stay frozen."""

    def __init__(self, body: Update, heads: TaskHeads, first: int) -> None:
        self.region = body.region
        self._body, self._heads, layer = body, heads, heads.layer
        shape = layer.out_features - heads.first_row(first), layer.in_features + 1
        self._free = nn.Parameter(torch.zeros(shape, device=layer.weight.device))

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        parameters, layer = self._body.attach(undo), self._heads.layer
        if not len(self._free):
            return parameters
        layer.register_parameter(PARAMETER_NAME, self._free)
        undo.callback(delattr, layer, PARAMETER_NAME)
        undo.enter_context(layer.register_forward_hook(self._add))
        return [*parameters, self._free]

    def deltas(self) -> dict[str, Delta]:
        return self._body.deltas()

    def kept_apart(self) -> dict[str, Tensor]:
        return self._body.kept_apart()

    def rehearse(self, backward: Backward, rows: list[Encoded], old: list[Encoded]) -> Tensor | None:
        def afresh(some: list[Encoded]) -> Tensor:
            # A rule that takes several gradients clears only those of its own parameters.
            self._free.grad = None
            return backward(some)

        return self._body.rehearse(afresh, rows, old)

    def penalty(self) -> Tensor | float:
        return self._body.penalty()

    def trained_heads(self) -> Tensor:
        values = self._heads.values()
        values[len(values) - len(self._free) :] += self._free.detach().cpu()
        return values

    def _add(self, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        added = nn.functional.linear(args[0].float(), self._free[:, :-1], self._free[:, -1])
        return output + nn.functional.pad(added, (output.shape[-1] - len(self._free), 0)).to(output.dtype)
