"""FS-DGPM (Deng et al. 2021): GPM with learned strengths, a buffer of old rows, and steps that seek flat minima."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.baselines.projection import Gpm, projectors
from parsp_mm.methods.method import Lesson
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.updates import Backward, DirectUpdate, Update
from parsp_mm.registry import register_method

SHARPNESS = 10


@register_method("fs-dgpm")
@dataclass(frozen=True, kw_only=True)
class FsDgpm(Gpm):
    """FS-DGPM (Deng et al. 2021): it seeks flat minima, and learns each direction's strength on replayed rows."""

    buffer_rows: int = 1000
    """How many old rows are kept."""
    uphill_lr: float = 0.001
    """Of the step that seeks the sharpest point inside the old directions."""
    strength_lr: float = 0.01
    """The rate at which the strengths learn."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "buffer_rows", "uphill_lr", "strength_lr")
        require(not self.replay, "this method has its own buffer; set buffer_rows, not replay")

    @property
    def promises(self) -> tuple[str, ...]:
        return ()

    @property
    def protects_anchors(self) -> bool:
        return False

    @property
    def reservoir(self) -> int:
        return self.buffer_rows

    def begin(self, lesson: Lesson) -> Update:
        return _FlatUpdate(self, lesson, {source: one.basis for source, one in projectors(lesson).items()})


class _FlatUpdate(DirectUpdate):
    def __init__(self, settings: FsDgpm, lesson: Lesson, bases: Mapping[str, Tensor]) -> None:
        super().__init__(lesson.adapter, [matrix.key for matrix in lesson.adapter.matrices])
        self._settings = settings
        self._spans: dict[Matrix, tuple[Tensor, nn.Parameter]] = {}
        for matrix in (matrix for matrix in lesson.adapter.matrices if matrix.source in bases):
            basis = bases[matrix.source].to(matrix.weight.parameter.device)
            known = lesson.kept_apart.get(matrix.key, torch.ones(0))
            strengths = torch.cat([known, torch.ones(basis.shape[1] - len(known))])
            self._spans[matrix] = basis, nn.Parameter(strengths.to(basis))

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        # The strengths get no gradient. They are listed so that a snapshot holds them.
        self._trained = super().attach(undo)
        return [*self._trained, *(strengths for _, strengths in self._spans.values())]

    def rehearse(self, backward: Backward, rows: list[Encoded], old: list[Encoded]) -> Tensor:
        backward(rows)
        inside = {matrix: _gradient(matrix) @ basis for matrix, (basis, _) in self._spans.items()}
        before = {matrix: matrix.weight.values.clone() for matrix in self._spans}
        for matrix, (basis, strengths) in self._spans.items():
            matrix.weight.values.add_(inside[matrix] * strengths.data @ basis.T, alpha=self._settings.uphill_lr)
        _clear(self._trained)
        loss = backward(rows + old)
        for matrix, (basis, strengths) in self._spans.items():
            matrix.weight.values.copy_(before[matrix])
            along = _gradient(matrix) @ basis
            slope = self._settings.uphill_lr * (along * inside[matrix]).sum(dim=0)
            strengths.data = torch.sigmoid(SHARPNESS * (strengths.data - self._settings.strength_lr * slope))
            _gradient(matrix).sub_(along * strengths.data @ basis.T)
        return loss

    def kept_apart(self) -> dict[str, Tensor]:
        return {matrix.key: strengths.detach().cpu().clone() for matrix, (_, strengths) in self._spans.items()}


def _gradient(matrix: Matrix) -> Tensor:
    assert matrix.weight.parameter.grad is not None
    return matrix.weight.orient(matrix.weight.parameter.grad)


def _clear(parameters: Sequence[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = None
