"""The memory of the gradient-projection family: per input, directions cut by a threshold, each with a strength."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.errors import require
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.memory import NOISE, Memory, fold, input_widths
from parsp_mm.protection.projected import Projector
from parsp_mm.protection.sources import (
    by_source,
    gradient_rows,
    inputs_at,
    sample_positions,
    sampled_patches,
    stacked_by_source,
)

TIE = 1e-5

State = dict[str, Tensor]
"""One input's tensors. `basis` and, if it is soft, `strength` make its projector."""


def folded(*factors: Tensor) -> Tensor:
    """`U Sigma` of these columns side by side, in fp64, with no more columns than their rank."""
    joined = torch.cat([factor.double() for factor in factors], dim=1)
    if not joined.shape[1]:
        return joined
    factor = fold(joined, joined[:, :0].T, len(joined))
    values: Tensor = factor.norm(dim=0)
    return factor[:, values > NOISE * values.max()]


def split(factor: Tensor) -> tuple[Tensor, Tensor]:
    """A folded factor's directions and singular values."""
    values = factor.norm(dim=0)
    return factor / values, values


def count_reaching(amounts: Tensor, wanted: Tensor | float) -> int:
    """How many of the first amounts it takes to reach the wanted sum."""
    return int((amounts.cumsum(0) - amounts < wanted).sum())


def count_within(amounts: Tensor, share: float) -> int:
    """How many of the first amounts stay within a share of their sum, and at least one.

    Equal amounts stay together: their directions are any rotation of each other, so a cut would drop one at random.
    """
    sums = amounts.cumsum(0)
    last = max(0, int((sums <= share * sums[-1:]).sum()) - 1)
    return int((amounts >= (1 - TIE) * amounts[last : last + 1]).sum())


def extension(basis: Tensor, inputs: Tensor, share: float) -> Tensor:
    """The strongest part of the inputs outside the basis, folded: just enough to cover a share of their energy."""
    outside = inputs
    # Twice: a stored basis is orthonormal only to 1e-7.
    for _ in range(2):
        outside = outside - basis @ (basis.T @ outside)
    outside = folded(outside)
    energies, total = outside.square().sum(dim=0), inputs.square().sum()
    return outside[:, : count_reaching(energies, energies.sum() - max(1 - share, NOISE**2) * total)]


def strengths(values: Tensor, alpha: float) -> Tensor:
    """1 for the largest singular value, and nearer to 1 for the others the larger alpha is."""
    if not values.any():
        return values
    return ((alpha + 1) * values / (alpha * values + values.max())).clamp(max=1)


@dataclass(frozen=True)
class Seen:
    """What a task showed at one input, in columns. A source that the rule does not use has none."""

    inputs: Tensor
    gradients: Tensor
    earlier_tasks: int
    groups: Sequence[Tensor] = ()
    """The inputs again, by the rule's groups of rows."""


class Rule(Protocol):
    @property
    def uses_inputs(self) -> bool: ...

    @property
    def uses_gradients(self) -> bool: ...

    def grouped(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> list[Sequence[Encoded]]: ...

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State: ...


@dataclass(frozen=True, kw_only=True)
class Spans(Memory):
    rule: Rule

    def remember(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> Self:
        matrices = by_source(backbone.matrices)
        groups = self.rule.grouped(backbone, sample(rows, self.rows, seed), seed) if self.rule.uses_inputs else []
        each = replace(self, positions=self.positions and max(1, self.positions // max(1, len(groups))))
        inputs = [each._inputs(backbone, group, seed) for group in groups]
        gradients = {}
        if self.rule.uses_gradients:
            by_matrix = gradient_rows(backbone, backbone.matrices, sample(rows, self.gradient_rows, seed))
            gradients = stacked_by_source(backbone.matrices, by_matrix)
        tensors: State = {}
        for source in ranks.share_of_layers(list(matrices)):
            state, none = self.state(source), torch.zeros(0, matrices[source].columns)
            read, gradient = [own.pop(source, none) for own in inputs] or [none], gradients.pop(source, none)
            is_finite = all(one.isfinite().all() for one in (*read, gradient))
            require(is_finite, f"the activations at '{source}' are not finite; lower the learning rate")
            if projector := self.projector(source):
                # Algorithm 1 stacks the gradient as the task's own steps saw it.
                gradient = projector.apply(gradient)
            tasks, device = int(state.get("tasks", 0)), matrices[source].weight.algebra_device
            parts = [folded(one.T.to(device)) for one in read]
            seen = Seen(folded(*parts) if parts[1:] else parts[0], gradient.T.to(device).double(), tasks, parts)
            state = self.rule.absorb({name: tensor.to(device).double() for name, tensor in state.items()}, seen)
            covered = (state["basis"].T @ seen.inputs).square().sum() / seen.inputs.square().sum()
            state |= {"tasks": torch.tensor(tasks + 1), "covered": covered.nan_to_num(-1)}
            tensors |= {f"{source}.{name}": tensor.float().cpu().contiguous() for name, tensor in state.items()}
        return self._with_shares(tensors)

    def stored_bytes(self, backbone: Backbone) -> int:
        widths = input_widths(backbone)
        return sum(4 * 3 * width**2 for width in widths)

    def state(self, source: str) -> State:
        parts = ((name.rpartition("."), tensor) for name, tensor in self.tensors.items())
        return {part: tensor for (own, _, part), tensor in parts if own == source}

    def projector(self, source: str) -> Projector | None:
        basis = self.tensors.get(f"{source}.basis")
        return None if basis is None else Projector(basis, self.tensors.get(f"{source}.strength"))

    def capacity(self) -> dict[str, dict[str, float]]:
        """For each input that was read: its width, its free dimensions, and the last task's energy in the others."""
        report: dict[str, dict[str, float]] = {}
        for source in self.sources:
            (width, rank), covered = self.tensors[f"{source}.basis"].shape, float(self.tensors[f"{source}.covered"])
            if covered >= 0:
                report[source] = {"width": width, "free": width - rank, "covered": min(1.0, covered)}
        return report

    def _inputs(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> dict[str, Tensor]:
        if backbone.task_heads:
            return sampled_patches(backbone, rows, self.positions, seed)
        wanted = sample_positions(rows, self.positions, seed)
        found: dict[str, Tensor] = {}
        for chunk in inputs_at(backbone, by_source(backbone.matrices), rows, wanted):
            for source in list(chunk):
                vectors = chunk.pop(source)
                found[source] = folded(found[source].T, vectors.T).T.float() if source in found else vectors
        return found
