"""The constrained layer: a trainable change beside a frozen matrix, which it never has to read."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.model.blocks import Slice
from parsp_mm.protection.deltas import Delta

PARAMETER_NAME = "parsp_delta"


def project_off(matrix: Tensor, basis: Tensor | None) -> Tensor:
    """Eq. 7: `G - (G U) U^T`, with no width x width projector."""
    return matrix if basis is None else matrix - (matrix @ basis) @ basis.T


class ConstrainedLayer(nn.Module, ABC):
    """The constraint is in how `free` is used, so no optimiser, weight decay or dtype can break it."""

    index: Tensor

    def __init__(self, part: Slice, shape: tuple[int, int]) -> None:
        super().__init__()
        self.part, self.key, self.is_on = part, part.matrix.key, True
        self.free = nn.Parameter(torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("index", part.index, persistent=False)

    @abstractmethod
    def added(self, inputs: Tensor) -> Tensor:
        """To the slice's outputs, given the slice's inputs."""

    @abstractmethod
    def delta(self) -> Delta:
        """The change so far, which can be merged, taken out again, and written as a pair of factors."""

    def attach(self, undo: ExitStack) -> nn.Parameter:
        module = self.part.matrix.module
        module.add_module(PARAMETER_NAME, self.to(self.part.matrix.weight.parameter.device))
        undo.callback(delattr, module, PARAMETER_NAME)
        undo.enter_context(module.register_forward_hook(_run_layer))
        return self.free

    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        if not self.is_on:
            return output
        if self.part.axis == 0:
            return output.index_add(-1, self.index, self.added(inputs).to(output.dtype))
        is_whole = len(self.index) == inputs.shape[-1]
        return output + self.added(inputs if is_whole else inputs.index_select(-1, self.index))


def _run_layer(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Any:
    # Looked up, since `DataParallel` gives each replica of the module a layer of its own.
    return module.get_submodule(PARAMETER_NAME)(args[0], output)


class NullSpaceLayer(ConstrainedLayer):
    """`delta = A - (A U) U^T`. With gains, one for each row of the matrix, A's rows are multiplied by theirs."""

    basis: Tensor | None
    gains: Tensor | None

    def __init__(self, part: Slice, basis: Tensor | None, gains: Tensor | None = None) -> None:
        super().__init__(part, part.shape)
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("gains", None if gains is None else gains[part.index, None], persistent=False)

    @property
    def _gained(self) -> Tensor:
        return self.free if self.gains is None else self.gains * self.free

    def added(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.free.device.type, enabled=False):
            delta = project_off(self._gained, self.basis).to(inputs.dtype)
        return inputs @ delta.T

    def delta(self) -> Delta:
        values, basis = self._gained.detach().cpu().double(), None if self.basis is None else self.basis.cpu()
        # Twice: the fp32 basis is orthonormal only to 1e-7, and Adam can leave most of A inside its span.
        for _ in range(2):
            values = project_off(values, None if basis is None else basis.double())
        return Delta.on_slice(self.part, values.float(), basis)


class ReleasedLayer(ConstrainedLayer):
    """For a correction under the hard projection: an old direction is only slowed, the more the stronger it is."""

    basis: Tensor
    strengths: Tensor
    SOFTNESS, GAIN = 0.3, 3.0

    def __init__(self, part: Slice, basis: Tensor, energies: Tensor) -> None:
        super().__init__(part, part.shape)
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("strengths", 1 - (1 + energies * len(basis) / self.SOFTNESS).rsqrt(), persistent=False)

    def added(self, inputs: Tensor) -> Tensor:
        return inputs @ self._change().to(inputs.dtype).T

    def delta(self) -> Delta:
        return Delta.on_slice(self.part, self._change().detach().cpu(), self.basis.cpu())

    def _change(self) -> Tensor:
        with torch.autocast(self.free.device.type, enabled=False):
            return self.GAIN * (self.free - (self.free @ self.basis * self.strengths) @ self.basis.T)
