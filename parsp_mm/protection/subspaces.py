"""PaRSP's memory: per input, the uncentred covariance of old tasks or a bounded factor of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from parsp_mm import ranks
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.encoders import encoder_inputs
from parsp_mm.protection.memory import NOISE, Memory, fold, input_widths
from parsp_mm.protection.sources import by_source, gradient_rows, inputs_at, sample_positions, stacked_by_source

Source = Literal["activations", "gradients", "both"]

# What is left of a sketch outside a basis is spread over many directions, so a few measure it well.
SKETCHES = 4


@dataclass(frozen=True)
class Basis:
    directions: Tensor
    """[width, rank], orthonormal."""
    clamped: bool
    energies: Tensor


@dataclass(frozen=True, kw_only=True)
class Subspaces(Memory):
    """An input's parts: `moment`, the factor [width, keep] or the covariance; `energy`, its untruncated diagonal;
    and `sketch`, [width, tasks, sketches], random signed sums of each task's vectors.
    """

    form: Literal["bounded", "dense"]
    keep: int
    source: Source = "activations"
    coverage: float | None = None
    """The share of old energy up to which the rank grows. None: it is fixed."""
    budget: int = 0
    """The bytes up to which the factors grow with it."""

    def remember(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Self:
        matrices = [matrix for block in backbone.blocks for matrix in block.matrices]
        readers = by_source([*matrices, *(block.output for block in backbone.encoder_blocks)])
        widths = {source: matrix.columns for source, matrix in readers.items()}
        widths |= {block.output.source: block.units for block in backbone.encoder_blocks}
        most = max(self.keep, self.budget // (4 * sum(widths.values())) if self.coverage else 0)
        sketches = {source: torch.zeros(widths[source], SKETCHES) for source in ranks.share_of_layers(list(widths))}
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.rpartition(".")[0] in sketches}
        for number, chunk in enumerate(self._vectors(backbone, matrices, rows, seed)):
            for source in [source for source in sketches if source in chunk]:
                vectors, generator = chunk.pop(source), torch.Generator().manual_seed(derive_seed(seed, number, source))
                sketches[source] += vectors.T @ torch.randn(len(vectors), SKETCHES, generator=generator).sign()
                self._add(tensors, source, vectors, most, readers[source].weight.algebra_device)
        for source, sketch in sketches.items():
            old = tensors.get(f"{source}.sketch", torch.zeros(len(sketch), 0, SKETCHES))
            tensors[f"{source}.sketch"] = torch.cat([old, sketch[:, None]], dim=1)
        return self._with_shares(tensors)

    def _vectors(
        self, backbone: Backbone, matrices: Sequence[Matrix], rows: Sequence[Encoded], seed: int
    ) -> Iterator[dict[str, Tensor]]:
        """Every task has energy 1 in all, of which each of two sources has half."""
        scale = math.sqrt(0.5 if self.source == "both" else 1.0)
        if self.source != "gradients":
            wanted = sample_positions(some := sample(rows, self.rows, seed), self.positions, seed)
            root = math.sqrt(sum(map(len, wanted))) / scale
            for chunk in inputs_at(backbone, by_source(matrices), some, wanted):
                for vectors in chunk.values():
                    # Unit length, or a few huge activations own the spectrum.
                    normalize(vectors, dim=1, out=vectors).div_(root)
                yield chunk
        if self.source != "activations":
            gradients = gradient_rows(backbone, matrices, sample(rows, self.gradient_rows, seed), self.keep)
            stacks = stacked_by_source(matrices, gradients)
            yield {source: scale * stack / stack.norm().clamp(min=1e-30) for source, stack in stacks.items()}
        if backbone.encoder_blocks:
            yield encoder_inputs(backbone, rows, self.positions, seed)

    def stored_bytes(self, backbone: Backbone) -> int:
        widths = input_widths(backbone)
        stored = sum(4 * width * (2 * width if self.form == "dense" else self.keep) for width in widths)
        return max(stored, self.budget if self.coverage else 0)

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
        return Basis(left[:, :used].float().contiguous(), used < wanted, values[:used].float().square())

    def capacity(self, rank: int, max_share: float) -> dict[str, dict[str, float]]:
        """Per input: its width, how many dimensions stay free, and how much old energy the others cover."""
        report = {}
        for source in self.sources:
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
        for source in self.sources:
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
        old, vectors = (tensor.to(device) for tensor in (old, vectors))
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
