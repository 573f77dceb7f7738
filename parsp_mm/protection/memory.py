"""What every form of memory has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.data.task import Task
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.protection.deltas import Delta

# Singular values below this share of the largest are rounding noise; relative, so that no scale can move it.
NOISE = 1e-6
POSITIONS_PER_FOLD = 4096


def input_widths(backbone: Backbone) -> list[int]:
    """Matrices that share an input count once."""
    return list({matrix.source: matrix.columns for matrix in backbone.matrices}.values())


def fold(factor: Tensor, vectors: Tensor, keep: int) -> Tensor:
    """The incremental basis: `U Sigma` of `[factor, vectors^T]`, cut to `keep` columns, by the smaller Gram matrix.

    Storing the product, not U, avoids dividing by small singular values, where the Gram matrix is imprecise.
    """
    joined = torch.cat([factor, vectors.T], dim=1)
    if joined.shape[1] <= joined.shape[0]:
        _, right = torch.linalg.eigh(joined.T @ joined)
        return torch.mm(joined, right[:, -keep:].flip(1))
    # Squaring halves the digits, and here no product with the data restores them.
    precise = joined.double()
    energies, left = torch.linalg.eigh(precise @ precise.T)
    folded: Tensor = left[:, -keep:] * energies[-keep:].clamp(min=0).sqrt()
    return folded.flip(1).to(joined.dtype)


@dataclass(frozen=True, kw_only=True)
class Memory(ABC):
    """Immutable, so that a task that fails leaves the memory as it was."""

    rows: int
    positions: int | None
    gradient_rows: int | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Named `<source>.<part>`, and on the CPU."""

    @property
    def settings(self) -> dict[str, object]:
        return {name: repr(value) for name, value in vars(self).items() if name != "tensors"}

    @abstractmethod
    def remember(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Self:
        """Add a task to every candidate matrix, since a later task may choose any of them."""

    @abstractmethod
    def stored_bytes(self, backbone: Backbone) -> int:
        """At most."""

    def traced_bytes(self, backbone: Backbone) -> int:
        """About how many it holds while it remembers."""
        return 4 * min(self.positions or POSITIONS_PER_FOLD, POSITIONS_PER_FOLD) * sum(input_widths(backbone))

    def as_general(self) -> Self:
        """For rows that stand for all that the base model can do."""
        return self

    def corrected(self, backbone: Backbone, seed: int) -> Self:
        """Without what a correction has just overruled."""
        return self

    def before_step(self, backbone: Backbone, rows: Sequence[Encoded], task: Task) -> KeptPrompts | None:
        """The prompts that a task leaves so nearly alone that it is trained and remembered on their answers."""
        return None

    def rows_for(self, backbone: Backbone, rows: Sequence[Encoded], task: Task) -> Sequence[Encoded]:
        """Those by which a task is remembered."""
        return rows

    def after_step(self, backbone: Backbone, rows: Sequence[Encoded], seed: int, task: Task, *, taught: bool) -> Self:
        rows = self.rows_for(backbone, rows, task) if taught else rows
        return (self.corrected(backbone, seed) if task.corrects else self).remember(backbone, rows, seed)

    def disturbance(self, deltas: Mapping[str, Delta]) -> list[float]:
        """For each step that is remembered, how far the deltas move its answers, if this memory can tell."""
        return []

    @property
    def sources(self) -> list[str]:
        return sorted({key.rpartition(".")[0] for key in self.tensors})

    def _with_shares(self, own: dict[str, Tensor]) -> Self:
        return replace(self, tensors=ranks.gather_layers(own))
