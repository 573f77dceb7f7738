"""The update of whole matrices behind a hard or a soft projector."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.model.blocks import Matrix, override_forward
from parsp_mm.model.weights import Kernel
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.layers import PARAMETER_NAME
from parsp_mm.protection.updates import Update

Mixing = Callable[[Tensor, bool], Tensor]
"""Multiplies rows by a matrix that stands between a weight and its input; if asked, by its transpose."""


@dataclass(frozen=True)
class Projector:
    """`P = I - S diag(strength) S^T`"""

    basis: Tensor
    strength: Tensor | None = None
    """None: all ones, which is a hard projector."""

    @property
    def free(self) -> int:
        return len(self.basis) - (self.basis.shape[1] if self.strength is None else int((self.strength >= 1).sum()))

    def apply(self, rows: Tensor) -> Tensor:
        inside = rows @ self.basis
        return rows - (inside if self.strength is None else inside * self.strength) @ self.basis.T

    def clear(self, rows: Tensor) -> Tensor:
        """Twice, since the basis is orthonormal only to 1e-7. What shrinks again was nothing but rounding."""
        twice = self.apply(once := self.apply(rows))
        return twice if twice.norm() > once.norm() / 2 else torch.zeros_like(twice)

    def root(self) -> "Projector":
        return self if self.strength is None else replace(self, strength=1 - (1 - self.strength).sqrt())

    def to(self, like: Tensor) -> "Projector":
        return Projector(self.basis.to(like), None if self.strength is None else self.strength.to(like))


def run_mixed(matrix: Matrix, mixing: Mixing, inputs: Tensor) -> Tensor:
    if _is_cheaper_on_inputs(matrix, inputs):
        return matrix.run(mixing(inputs.float(), True).to(inputs.dtype), matrix.weight.values)
    return matrix.run(inputs, mixing(matrix.weight.values.float(), False).to(inputs.dtype))


def _is_cheaper_on_inputs(matrix: Matrix, inputs: Tensor) -> bool:
    return not isinstance(matrix.weight, Kernel) and inputs.numel() < matrix.rows * matrix.columns


class ProjectedUpdate(Update):
    """`delta = A P^(1/2)`, so that an SGD step on `A` is `G P` on the weight. With `A P` it would be `G P P`.

    It replaces each module's forward pass, since a hook would have to run a convolution twice.
    """

    def __init__(self, matrices: Sequence[Matrix], projectors: Mapping[str, Projector]) -> None:
        """Projectors are by source. A matrix without one is free, and one with no free direction is left out."""
        self.matrices = [one for one in matrices if one.source not in projectors or projectors[one.source].free]
        self.mixings: dict[str, Mixing] = {}
        self._projectors = projectors
        self._on_device: dict[str, Projector] = {}
        self._free: dict[str, nn.Parameter] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        for matrix in self.matrices:
            free = self._free[matrix.key] = nn.Parameter(
                matrix.weight.values.new_zeros(matrix.shape, dtype=torch.float)
            )
            if matrix.source in self._projectors:
                self._on_device[matrix.source] = self._projectors[matrix.source].root().to(free)
            matrix.module.register_parameter(PARAMETER_NAME, free)
            undo.callback(delattr, matrix.module, PARAMETER_NAME)
            override_forward(undo, matrix.module, partial(self._run, matrix))
        return list(self._free.values())

    def deltas(self) -> dict[str, Delta]:
        found = {}
        for matrix in self.matrices:
            values, projector = self._free[matrix.key].detach().cpu(), self._projectors.get(matrix.source)
            is_hard = projector is not None and projector.strength is None
            if projector is not None:
                values = self._scale(matrix) * (projector.clear(values) if is_hard else projector.root().apply(values))
            found[matrix.key] = Delta(values=values.clone(), basis=projector.basis if projector and is_hard else None)
        return found

    def _scale(self, matrix: Matrix) -> float:
        return 1.0

    def _project(self, matrix: Matrix, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return self._on_device[matrix.source].apply(rows) if matrix.source in self._on_device else rows

    def _delta(self, matrix: Matrix) -> Tensor:
        return self._project(matrix, self._free[matrix.key])

    def _added(self, matrix: Matrix, inputs: Tensor) -> Tensor:
        return self._project(matrix, inputs) @ self._free[matrix.key].T

    def _run(self, matrix: Matrix, inputs: Tensor) -> Tensor:
        mixing = self.mixings.get(matrix.key, lambda rows, _: rows)
        if _is_cheaper_on_inputs(matrix, inputs):
            mixed = mixing(inputs.float(), True)
            output = matrix.run(mixed.to(inputs.dtype), matrix.weight.values)
            return output + self._added(matrix, mixed).to(output.dtype)
        return matrix.run(inputs, mixing(matrix.weight.values + self._delta(matrix), False).to(inputs.dtype))


class ProjectedSteps(ProjectedUpdate):
    """The optimiser sees raw gradients, and its steps are multiplied by `P / |P|`, for a hard projector."""

    def _scale(self, matrix: Matrix) -> float:
        return float(self._projectors[matrix.source].free ** -0.5) if matrix.source in self._projectors else 1.0

    def _delta(self, matrix: Matrix) -> Tensor:
        free = self._free[matrix.key]
        return self._scale(matrix) * self._project(matrix, free.detach()) + (free - free.detach())

    def _added(self, matrix: Matrix, inputs: Tensor) -> Tensor:
        free = self._free[matrix.key]
        raw = inputs.detach() @ free.T
        return self._scale(matrix) * self._project(matrix, inputs) @ free.detach().T + (raw - raw.detach())
