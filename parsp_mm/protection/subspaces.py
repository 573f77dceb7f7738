"""What is remembered of old tasks: per input, their uncentred covariance or a bounded factor of it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm import ranks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded, plan_passes
from parsp_mm.backbone.tracing import Trace
from parsp_mm.console import progress
from parsp_mm.errors import require
from parsp_mm.hashing import sample

POSITIONS_PER_FOLD = 4096
# Singular values below this share of the largest are rounding noise; relative, so that no scale can move it.
NOISE = 1e-6
# What is left of a sketch outside a basis is spread over many directions, so a few measure it well.
SKETCHES = 4


def fold(factor: Tensor, vectors: Tensor, keep: int) -> Tensor:
    """The incremental basis: `U Sigma` of `[factor, vectors^T]`, cut to `keep` columns, by the smaller Gram matrix.

    Storing the product, not U, avoids dividing by small singular values, where the Gram matrix is imprecise.
    """
    joined = torch.cat([factor, vectors.T], dim=1)
    if joined.shape[1] <= joined.shape[0]:
        _, right = torch.linalg.eigh(joined.T @ joined)
        return torch.mm(joined, right[:, -keep:].flip(1))
    # Squaring halves the digits, and here no product with the data restores them.
    joined = joined.double()
    energies, left = torch.linalg.eigh(joined @ joined.T)
    folded: Tensor = left[:, -keep:] * energies[-keep:].clamp(min=0).sqrt()
    return folded.flip(1).float()


def sample_positions(rows: Sequence[Encoded], count: int | None, seed: int) -> list[list[int]]:
    """For each row, which positions to remember: half of all from answers, where there are that many."""
    answers, others = [], []
    for index, row in enumerate(rows):
        first_answer = row.length - len(row.targets)
        others += [(index, at) for at in range(first_answer)]
        answers += [(index, at) for at in range(first_answer, row.length)]
    if count is not None and count < len(answers) + len(others):
        generator = random.Random(seed)
        answers = generator.sample(answers, min(len(answers), max(count // 2, count - len(others))))
        others = generator.sample(others, count - len(answers))
    chosen: list[list[int]] = [[] for _ in rows]
    for index, at in sorted(answers + others):
        chosen[index].append(at)
    return chosen


def _traces(
    adapter: Adapter, rows: Sequence[Encoded], wanted: Sequence[Sequence[int]], modules: Sequence[nn.Module]
) -> Iterator[Trace]:
    """The wanted positions, about a fold's worth at a time. Those of other ranks' passes are zero."""
    passes = [used for group in plan_passes(rows) if (used := [index for index in group if wanted[index]])]
    counts = [sum(len(wanted[index]) for index in group) for group in passes]
    found = Trace(0)
    for number, group in enumerate(progress(passes, "remembering")):
        if found.filled == found.size:
            fitting = [size for size in accumulate(counts[number:]) if size <= POSITIONS_PER_FOLD]
            found = Trace(max(fitting, default=counts[number]))
        if number % ranks.count() == ranks.index():
            with adapter.batch([rows[index] for index in group]) as batch:
                found.record(adapter, batch, batch.locate([wanted[index] for index in group]), modules)
        else:
            found.filled += counts[number]
        if found.filled == found.size:
            yield found


@dataclass(frozen=True)
class Basis:
    directions: Tensor
    """[width, rank], orthonormal."""
    clamped: bool


@dataclass(frozen=True, kw_only=True)
class Subspaces:
    """Immutable, so that a task that fails leaves the memory as it was. Tensors stay on the CPU."""

    form: Literal["bounded", "dense"]
    keep: int
    rows: int
    positions: int | None
    coverage: float | None = None
    """The share of old energy up to which the rank grows. None: it is fixed."""
    budget: int = 0
    """The bytes up to which the factors grow with it."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """`<source>.moment`: the factor [width, keep] or the covariance. `<source>.energy`: its untruncated diagonal.

    `<source>.sketch`: [width, tasks, sketches], random signed sums of each task's vectors.
    """

    @property
    def settings(self) -> tuple[object, ...]:
        return self.form, self.keep, self.rows, self.positions, self.coverage, self.budget

    def remember(self, adapter: Adapter, rows: Sequence[Encoded], seed: int) -> "Subspaces":
        """Add a task's inputs to every candidate matrix, since a later task may choose any of them.

        Ranks divide first the passes, and then the inputs to fold.
        """
        matrices = {matrix.source: matrix for block in adapter.blocks for matrix in block.matrices}
        most = max(
            self.keep, self.budget // (4 * sum(one.columns for one in matrices.values())) if self.coverage else 0
        )
        rows = sample(rows, self.rows, seed)
        wanted = sample_positions(rows, self.positions, seed)
        total = sum(map(len, wanted))
        sketches = {source: torch.zeros(matrices[source].columns, SKETCHES) for source in ranks.share(list(matrices))}
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.rpartition(".")[0] in sketches}
        generator = torch.Generator().manual_seed(seed)
        for found in _traces(adapter, rows, wanted, [matrix.module for matrix in matrices.values()]):
            own = {}
            for source, matrix in matrices.items():
                inputs = found.inputs.pop(matrix.module, None)
                inputs = ranks.total(torch.zeros(found.size, matrix.columns) if inputs is None else inputs)
                signs = torch.randn(found.size, SKETCHES, generator=generator).sign()
                if source in sketches:
                    # Unit length, or a few huge activations own the spectrum; and every task has energy 1 in all.
                    vectors = normalize(inputs, dim=1) / total**0.5
                    own[source] = vectors
                    sketches[source] += vectors.T @ signs
            for source in sketches:
                self._add(tensors, source, own.pop(source), most, adapter.device)
        for source, sketch in sketches.items():
            old = tensors.get(f"{source}.sketch", torch.zeros(len(sketch), 0, SKETCHES))
            tensors[f"{source}.sketch"] = torch.cat([old, sketch[:, None]], dim=1)
        return replace(self, tensors={name: tensor for part in ranks.gather(tensors) for name, tensor in part.items()})

    def basis(self, source: str, columns: Tensor | None, rank: int, max_share: float) -> Basis:
        """The strongest old directions of an input, or of some columns of it, leaving room to learn in."""
        require(f"{source}.moment" in self.tensors, f"nothing is remembered for '{source}', so it cannot be protected")
        seen = slice(None) if columns is None else columns
        moment = self.tensors[f"{source}.moment"][seen]
        if self.form == "bounded":
            left, values, _ = torch.linalg.svd(moment.double(), full_matrices=False)
        else:
            energies, left = torch.linalg.eigh(moment[:, seen].double())
            left, values = left.flip(1), energies.flip(0).clamp(min=0).sqrt()
        wanted, used = self._ranks(values, self.tensors[f"{source}.energy"][seen], rank, max_share)
        return Basis(left[:, :used].float().contiguous(), used < wanted)

    def capacity(self, rank: int, max_share: float) -> dict[str, dict[str, float]]:
        """Per input: its width, how many dimensions stay free, and how much old energy the others cover."""
        report = {}
        for source in self._sources:
            moment, energy = self.tensors[f"{source}.moment"], self.tensors[f"{source}.energy"]
            if self.form == "bounded":
                values = moment.norm(dim=0)
            else:
                values = torch.linalg.eigvalsh(moment).flip(0).clamp(min=0).sqrt()
            _, used = self._ranks(values, energy, rank, max_share)
            report[source] = {
                "width": len(energy),
                "free": len(energy) - used,
                "covered": _share(values[:used], energy),
                **({"wanted": self.coverage} if self.coverage else {}),
            }
        return report

    def task_coverage(self, rank: int, max_share: float) -> list[float]:
        """Estimates, for each sketched task, the share of its energy that is protected, averaged over inputs."""
        outside = []
        for source in self._sources:
            moment, sketch = self.tensors[f"{source}.moment"], self.tensors[f"{source}.sketch"]
            if self.form == "bounded":
                # The factor's columns are orthogonal already.
                used = self._ranks(moment.norm(dim=0), self.tensors[f"{source}.energy"], rank, max_share)[1]
                basis = normalize(moment[:, :used], dim=0)
            else:
                basis = self.basis(source, None, rank, max_share).directions
            left = sketch.flatten(1) - basis @ (basis.T @ sketch.flatten(1))
            outside.append(left.view_as(sketch).square().sum(dim=0).mean(dim=1))
        return (1 - torch.stack(outside).mean(dim=0)).clamp(min=0).tolist()

    @property
    def _sources(self) -> list[str]:
        return sorted({key.rpartition(".")[0] for key in self.tensors})

    def _needed(self, values: Tensor, energy: Tensor) -> int:
        """The rank that covers the wanted share."""
        return int((values.square().cumsum(0) < self.coverage * energy.sum()).sum()) + 1 if self.coverage else 0

    def _ranks(self, values: Tensor, energy: Tensor, rank: int, max_share: float) -> tuple[int, int]:
        wanted = min(max(rank, self._needed(values, energy)), int((values > NOISE * values.max()).sum()))
        return wanted, min(wanted, max(1, int(max_share * len(energy))))

    def _add(self, tensors: dict[str, Tensor], source: str, vectors: Tensor, most: int, device: torch.device) -> None:
        require(
            bool(vectors.isfinite().all()), f"the activations at '{source}' are not finite; lower the learning rate"
        )
        width = vectors.shape[1]
        tensors[f"{source}.energy"] = tensors.get(f"{source}.energy", torch.zeros(width)) + vectors.square().sum(dim=0)
        old = tensors.get(f"{source}.moment", torch.zeros(width, width if self.form == "dense" else 0))
        # Apple's GPUs have neither fp64 nor eigh.
        old, vectors = (tensor.to(device) if device.type == "cuda" else tensor for tensor in (old, vectors))
        if self.form == "dense":
            # In fp32, squaring would drown the weaker directions.
            new = old.double().addmm(vectors.T.double(), vectors.double())
        else:
            new = fold(old, vectors, most)
            new = new[:, : max(self.keep, 2 * self._needed(new.norm(dim=0).cpu(), tensors[f"{source}.energy"]))]
        tensors[f"{source}.moment"] = new.cpu().contiguous()


def _share(values: Tensor, energy: Tensor) -> float:
    total = float(energy.sum())
    return min(1.0, float(values.square().sum()) / total) if total else 1.0
