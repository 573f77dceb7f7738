"""A run's whole change to each matrix as one pair of factors, made from the stored deltas a matrix at a time."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta, from_tensors, keys_of, spread
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import STARTING_ADAPTER, update_file
from parsp_mm.store.starting_adapter import adaptable_matrices

Factors = tuple[Tensor, Tensor]
"""The change is the first times the second."""


class Changes:
    def __init__(self, run: RunFolder, backbone: Backbone) -> None:
        require(not backbone.task_heads, "a classifier's heads are no part of a LoRA adapter; export a checkpoint")
        self._run = run
        self._files: dict[str, list[str]] = {}
        starting = [STARTING_ADAPTER] * run.has(STARTING_ADAPTER)
        for file in (*starting, *(update_file(task.stage) for task in run.record.tasks)):
            for key in keys_of(run.tensor_names(file)):
                self._files.setdefault(key, []).append(file)
        offered = adaptable_matrices(backbone) if starting else backbone.matrices
        self.matrices = [matrix for matrix in offered if matrix.key in self._files]
        for key in sorted(self._files.keys() - {matrix.key for matrix in self.matrices})[:1]:
            require(False, f"this run changed {key}, which our LoRA adapter cannot hold; export a checkpoint")
        require(bool(self.matrices), "this run has changed no weight")

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Of the exact factors, by key."""
        return {matrix.key: self._rank(matrix) for matrix in self.matrices}

    def exact(self, matrix: Matrix) -> Factors:
        """The tasks' own factors side by side. Once those outgrow the matrix, its change and an identity."""
        device, is_full = matrix.weight.algebra_device, self.ranks[matrix.key] == min(matrix.shape)
        total, found = torch.zeros(matrix.shape, device=device), []
        rows, columns = (torch.zeros(size, dtype=torch.bool) for size in matrix.shape)
        for delta in self._deltas(matrix):
            values = delta.values.to(device)
            if delta.left is not None and not is_full:
                left, right = spread(delta.left.to(device), delta.rows, matrix.rows), values.T
                found.append((left, spread(right, delta.columns, matrix.columns).T))
                continue
            total[delta.where] += values if delta.left is None else delta.left.to(device) @ values
            _mark(delta, rows, columns)
        if is_full:
            rows[:], columns[:] = matrix.rows <= matrix.columns, matrix.rows > matrix.columns
        found.append((_identity(rows, device).T, total[rows]))
        total[rows] = 0
        found.append((total[:, columns], _identity(columns, device)))
        return torch.cat([left for left, _ in found], dim=1), torch.cat([right for _, right in found])

    def cut(self, matrix: Matrix, rank: int) -> Factors:
        """The nearest change of at most that rank."""
        left, right = self.exact(matrix)
        if len(right) <= rank:
            return left, right
        basis, triangle = torch.linalg.qr(left)
        right = triangle @ right
        directions = torch.linalg.eigh((right @ right.T).double()).eigenvectors[:, -rank:].float()
        return basis @ directions, directions.T @ right

    def _rank(self, matrix: Matrix) -> int:
        rank, (rows, columns) = 0, (torch.zeros(size, dtype=torch.bool) for size in matrix.shape)
        for delta in self._deltas(matrix):
            if delta.left is None:
                _mark(delta, rows, columns)
            elif (rank := rank + len(delta.values)) >= min(matrix.shape):
                break
        return min(rank + int(rows.sum() + columns.sum()), *matrix.shape)

    def _deltas(self, matrix: Matrix) -> Iterator[Delta]:
        for file in self._files[matrix.key]:
            yield from_tensors(self._run.tensors(file, f"{matrix.key}/"))[matrix.key]


def _mark(delta: Delta, rows: Tensor, columns: Tensor) -> None:
    if delta.columns is not None:
        columns[delta.columns] = True
    else:
        rows[delta.where] = True


def _identity(chosen: Tensor, device: torch.device) -> Tensor:
    """Its rows that are chosen."""
    return (chosen.nonzero().to(device) == torch.arange(len(chosen), device=device)).float()
