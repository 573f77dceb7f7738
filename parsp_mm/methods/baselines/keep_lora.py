"""KeepLoRA (Luo et al. 2026): two factors, whose input side avoids the weights' and old tasks' directions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from parsp_mm.errors import require, require_positive
from parsp_mm.hashing import sample
from parsp_mm.methods.baselines.projection import Gpm, projectors
from parsp_mm.methods.method import Lesson, Optimiser, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix, Slice
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.layers import ConstrainedLayer, project_off
from parsp_mm.protection.sources import gradient_rows
from parsp_mm.protection.spans import count_reaching
from parsp_mm.protection.updates import ConstrainedUpdate, Update
from parsp_mm.registry import register_method


@register_method("keep-lora")
@dataclass(frozen=True, kw_only=True)
class KeepLora(Gpm):
    """KeepLoRA: a LoRA whose input side is the task's first gradient, outside what weights and old tasks use."""

    optimiser: Optimiser = "adamw"
    rank: int = 16
    """Of each task's update."""
    weight_threshold: float = 0.5
    """The share of a matrix's squared singular values whose directions are left alone."""
    threshold: float = 0.9
    threshold_step: float = 0.0
    memory_positions: int | None = 512
    gradient_rows: int = 32
    """How many rows that gradient is taken on."""

    reference_lr = 3e-3
    lr_exponent = 0.4
    takes_quantised = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rank", "gradient_rows")
        require(0 <= self.weight_threshold < 1, f"weight_threshold must be below 1, not {self.weight_threshold}")

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        return self.rank * sum(matrix.rows for matrix in backbone.matrices)

    def begin(self, lesson: Lesson) -> Update:
        backbone, old = lesson.adapter, {source: one.basis for source, one in projectors(lesson).items()}
        matrices = [matrix for block in backbone.blocks for matrix in block.matrices]
        gradients = gradient_rows(
            backbone, matrices, sample(lesson.rows, self.gradient_rows, lesson.seed), 4 * self.rank
        )
        layers = []
        for matrix in matrices:
            basis = old.get(matrix.source)
            strong = torch.linalg.qr(project_off(self._strongest(matrix), basis).T).Q
            _, _, right = torch.linalg.svd(project_off(project_off(gradients[matrix.key], basis), strong), False)
            down = project_off(project_off(right[: self.rank], basis), basis)
            layers.append(_FixedInputs(Slice(matrix, 1, torch.arange(matrix.columns)), down, basis))
        return ConstrainedUpdate(layers)

    def _strongest(self, matrix: Matrix) -> Tensor:
        """Rows that span the matrix's strongest input directions."""
        values = matrix.weight.exact(matrix.weight.algebra_device)
        is_wide = matrix.rows < matrix.columns
        energies, vectors = torch.linalg.eigh(values @ values.T if is_wide else values.T @ values)
        count = count_reaching(energies.flip(0), self.weight_threshold * energies.sum())
        best: Tensor = vectors.flip(1)[:, :count].T
        return (best @ values if is_wide else best).cpu()


class _FixedInputs(ConstrainedLayer):
    down: Tensor

    def __init__(self, part: Slice, down: Tensor, basis: Tensor | None) -> None:
        super().__init__(part, (part.matrix.rows, len(down)))
        self._basis = basis
        self.register_buffer("down", down.contiguous(), persistent=False)

    def added(self, inputs: Tensor) -> Tensor:
        return (inputs.float() @ self.down.T @ self.free.T).to(inputs.dtype)

    def delta(self) -> Delta:
        return Delta(left=self.free.detach().cpu().clone(), values=self.down.cpu(), basis=self._basis)
