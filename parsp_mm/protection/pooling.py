"""Pool the memories and the updates of runs that were taught apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from parsp_mm.hashing import digest
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta, spread
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.moments import Moments, Part
from parsp_mm.protection.tiles import Moment, tiled

# The energy that all directions have between them for what no sample has shown, as a share of the pool's.
RIDGE = 1e-3


def prototype_digests(memory: Memory) -> list[str]:
    """By these a step knows its own. They leave out the features, which depend on the device."""
    labels = memory.prototypes if isinstance(memory, Moments) else []
    return [digest(label.answer, label.tokens, label.shares)[:8] for label in labels]


@dataclass(frozen=True)
class Pool:
    """Runs in an order in which those that began alike are neighbours."""

    memories: Sequence[Moments]
    shared: Sequence[Moments | None]
    """For each run but the first, its memory when it parted from the one before it. None: that was not kept."""

    def sums(self, matrix: Matrix, part: Part) -> "Sums":
        whole = [memory.moment(matrix, part) for memory in self.memories]
        shared = [
            _overlap(*whole[at : at + 2]) if memory is None else memory.moment(matrix, part)
            for at, memory in enumerate(self.shared)
        ]
        return Sums(whole, shared)


@dataclass(frozen=True)
class Sums:
    whole: Sequence[Moment]
    shared: Sequence[Moment]

    @cached_property
    def total(self) -> Moment:
        return _definite(self.of(range(len(self.whole))))

    def of(self, runs: range) -> Moment:
        """What they have in common counts once."""
        total = self.whole[runs[0]]
        for at in runs[1:]:
            total += self.whole[at] + self.shared[at - 1] * -1
        return total


def _definite(moment: Moment) -> Moment:
    """The stored moments are rounded, so a difference of two can fall a little below zero."""
    if not torch.linalg.cholesky_ex(moment.tiles).info.any():
        return moment
    energies, directions = torch.linalg.eigh(moment.tiles)
    return Moment(directions * energies.clamp(min=0)[:, None] @ directions.mT)


def _overlap(first: Moment, second: Moment) -> Moment:
    """Along each of the directions that part the two, the lesser energy."""
    root = (first + second).root()
    half = torch.linalg.solve_triangular(root, first.tiles, upper=False)
    shares, directions = torch.linalg.eigh(torch.linalg.solve_triangular(root, half.mT, upper=False))
    directions = root @ directions
    return Moment(directions * shares.minimum(1 - shares).clamp(min=0)[:, None] @ directions.mT)


def weighed(matrix: Matrix, inputs: Sums, changes: Mapping[range, Sequence[Delta]]) -> list[Delta]:
    """`delta A_own A_all^-1` for the changes that each range of runs has. Where inputs are theirs alone, they keep
    their change, and where other runs have such inputs too, all get the mean.
    """
    everyone = range(len(inputs.whole))
    total, found = inputs.total, list(changes.get(everyone, ()))
    root = total.root(RIDGE * total.energy / matrix.columns)
    for runs in (runs for runs in changes if runs != everyone):
        others = total.tiles - inputs.of(runs).tiles
        for delta in changes[runs]:
            values = _all_columns(delta, matrix).to(root)
            lost = torch.cholesky_solve(others @ tiled(values.T), root).flatten(0, 1)[: matrix.columns].T
            found.append(replace(delta, values=(values - lost).float().cpu(), columns=None, basis=None))
    return found


def added_up(matrix: Matrix, deltas: Sequence[Delta]) -> Delta:
    """As factors, while those are smaller than the matrix."""
    if len(deltas) == 1:
        return deltas[0]
    factors = [(_all_rows(delta, matrix), _all_columns(delta, matrix)) for delta in deltas]
    left, values = torch.cat([left for left, _ in factors], dim=1), torch.cat([values for _, values in factors])
    is_small = len(values) * (matrix.rows + matrix.columns) < matrix.rows * matrix.columns
    return Delta(left=left, values=values) if is_small else Delta(values=left @ values)


def _all_columns(delta: Delta, matrix: Matrix) -> Tensor:
    return spread(delta.values.T, delta.columns, matrix.columns).T.contiguous()


def _all_rows(delta: Delta, matrix: Matrix) -> Tensor:
    return spread(torch.eye(len(delta.values)) if delta.left is None else delta.left, delta.rows, matrix.rows)
