"""Merge an update, and measure on the real weights whether it kept to its region and its null space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import Delta, merge
from parsp_mm.protection.region import Region, region_slices

LEAK_LIMIT = 1e-4


@dataclass
class Measured:
    """Norms over all of an update's weights, unless a field says otherwise."""

    delta: float = 0.0
    moved: float = 0.0
    """The change of the weights, after rounding."""
    outside: float = 0.0
    entries_outside: int = 0
    leak: float = 0.0
    """|delta U|"""
    worst_leak: float = 0.0
    """The largest |delta U| / |delta| of one matrix."""
    moved_leak: float = 0.0
    rounding: float = 0.0
    without_basis: int = 0
    """Matrices whose basis is missing or not orthonormal."""

    def add(self, name: str, tensor: Tensor) -> None:
        setattr(self, name, math.hypot(getattr(self, name), float(tensor.norm())))


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def merge_and_measure(backbone: Backbone, deltas: Mapping[str, Delta], region: Region | None) -> Measured:
    free = {part.matrix.key: part for part in region_slices(backbone, region or {})}
    found = Measured()
    for key, delta in deltas.items():
        weight = backbone.weights.get(key)
        before = weight.exact(weight.algebra_device).double() if weight else torch.empty(0)
        merge(backbone.weights, {key: delta})
        moved = backbone.weights[key].exact(before.device).double() - before
        stray = moved.masked_fill(free[key].mask().to(before.device), 0) if key in free else moved
        values = delta.dense(before.device).double()
        found.entries_outside += int(stray.count_nonzero())
        for name, tensor in (("delta", values), ("moved", moved), ("outside", stray)):
            found.add(name, tensor)
        found.add("rounding", moved[delta.where] - values)
        if delta.basis is None or not _is_basis(delta.basis, values.shape[-1]):
            found.without_basis += 1
            continue
        leak = values @ (basis := delta.basis.to(values))
        found.add("leak", leak)
        found.add("moved_leak", moved[delta.where] @ basis)
        found.worst_leak = max(found.worst_leak, share(float(leak.norm()), float(values.norm())))
    return found


def _is_basis(basis: Tensor, width: int) -> bool:
    return len(basis) == width and torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-4)
