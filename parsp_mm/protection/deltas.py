"""What a task did to the weights, in the form that is stored, merged and audited."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.errors import ParspError, require
from parsp_mm.model.blocks import Slice
from parsp_mm.model.room import put_aside
from parsp_mm.model.weights import Weight

# So many stay in a CPU's cache while terms are added to them.
CACHED_ENTRIES = 2**18
ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True, kw_only=True)
class Delta:
    """An fp32 change to one weight (out x in): to all of it, or to some rows or some columns."""

    values: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None
    left: Tensor | None = None
    """If given, the change is `left @ values`."""
    basis: Tensor | None = None
    """The protected directions, over the columns that the change covers."""
    is_rounded_once: bool = False
    """Whether the factors' terms are summed before they are rounded, wherever that can be done exactly."""

    @classmethod
    def on_slice(cls, part: Slice, values: Tensor, basis: Tensor | None = None) -> "Delta":
        rows, columns = (part.index, None) if part.axis == 0 else (None, part.index)
        return cls(values=values, rows=rows, columns=columns, basis=basis)

    @property
    def where(self) -> Any:
        if self.columns is not None:
            return slice(None), self.columns
        return ... if self.rows is None else self.rows

    def dense(self, device: torch.device | str = "cpu") -> Tensor:
        """It has the same bits on every device."""
        values = self.values.to(device)
        if self.left is None:
            return values
        total = values.new_empty(len(self.left), values.shape[1])
        if self.is_rounded_once and _has_exact_sums(self.left, self.values):
            # Apple's GPUs have no fp64.
            place = "cpu" if total.is_mps else device
            right, rows = values.to(place).double(), max(1, ENTRIES_AT_ONCE // values.shape[1])
            for part, left in zip(total.split(rows), self.left.to(place).double().split(rows), strict=True):
                part.copy_((left @ right).float())
            return total
        # Term by term: a matrix product rounds differently from one machine to the next.
        rows = max(1, CACHED_ENTRIES // values.shape[1] if total.is_cpu else len(total))
        for part, left in zip(total.zero_().split(rows), self.left.to(device).split(rows), strict=True):
            for column, row in zip(left.T, values, strict=True):
                part.add_(torch.outer(column, row))
        return total

    def times(self, inputs: Tensor) -> Tensor:
        return self.values @ inputs if self.left is None else self.left @ (self.values @ inputs)

    def norm(self) -> float:
        values = self.values.double()
        if self.left is None:
            return float(values.norm())
        left = self.left.double()
        return float(((left.T @ left) * (values @ values.T)).sum().abs().sqrt())


def _has_exact_sums(left: Tensor, values: Tensor) -> bool:
    """Products of fp16 numbers are multiples of 2^-48, so fp64 adds them exactly, in any order, up to 2^5."""
    is_half = all(torch.equal(one.half().float(), one) for one in (left, values))
    return is_half and float(left.double().abs().sum(dim=1).max()) * float(values.abs().max()) < 2**5


def scaled(deltas: Mapping[str, Delta], share: float) -> dict[str, Delta]:
    return {key: delta if share == 1 else replace(delta, values=delta.values * share) for key, delta in deltas.items()}


def spread(part: Tensor, index: Tensor | None, size: int) -> Tensor:
    """With rows of zeros for those that it does not cover."""
    return part if index is None else part.new_zeros(size, *part.shape[1:]).index_copy(0, index.to(part.device), part)


def to_tensors(deltas: Mapping[str, Delta]) -> dict[str, Tensor]:
    parts = {f"{key}/{part.name}": getattr(delta, part.name) for key, delta in deltas.items() for part in fields(Delta)}
    return {
        name: _shortest(torch.as_tensor(part)) for name, part in parts.items() if part is not None and part is not False
    }


def _shortest(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() and torch.equal(tensor.half().to(tensor), tensor) else tensor


def keys_of(names: Iterable[str]) -> set[str]:
    """The weights that stored tensors of these names change."""
    return {name.rpartition("/")[0] for name in names}


def from_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Delta]:
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        key, _, part = name.rpartition("/")
        parts[key][part] = tensor.float() if tensor.is_floating_point() else tensor if tensor.dim() else bool(tensor)
    try:
        return {key: Delta(**found) for key, found in parts.items()}
    except TypeError as error:
        raise ParspError(f"a stored update is malformed: {error}") from error


@torch.no_grad()
def merge(weights: Mapping[str, Weight], deltas: Mapping[str, Delta]) -> None:
    strangers = sorted(deltas.keys() - weights.keys())
    require(not strangers, f"the update is for weights that this model lacks: {', '.join(strangers[:3])}")
    for key, delta in deltas.items():
        try:
            weights[key].add(delta.where, delta.dense(weights[key].parameter.device))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise ParspError(f"the update does not fit weight '{key}' of shape {tuple(weights[key].shape)}") from error


def with_delta(weight: Weight, delta: Delta) -> Tensor:
    """A merged copy on the CPU, in the stored layout."""
    copy = replace(weight, parameter=nn.Parameter(weight.parameter.data.to("cpu", copy=True)))
    merge({"": copy}, {"": delta})
    return copy.parameter.data


def lost_to_rounding(weights: Mapping[str, Weight], deltas: Mapping[str, Delta]) -> float:
    """The norm of what a merge would add to weights below fp32, less the deltas."""
    errors = []
    for key, delta in deltas.items():
        if weights[key].remainder is None and (values := weights[key].values).dtype != torch.float32:
            exact = values[delta.where].float() + delta.dense(values.device)
            errors.append(float(torch.dist(exact.to(values.dtype).float(), exact)))
    return math.hypot(*errors)


@contextmanager
def reverting(weights: Mapping[str, Weight], deltas: Mapping[str, Delta], *, keep: bool) -> Iterator[None]:
    """Put the old bits back where the deltas go, if the block fails or `keep` is off."""
    before = {key: put_aside(weights[key].values[delta.where], copy=True) for key, delta in deltas.items()}
    remainders, finished = {key: weights[key].remainder for key in deltas}, False
    try:
        yield
        finished = True
    finally:
        if not (finished and keep):
            for key, old in before.items():
                weights[key].put(deltas[key].where, old)
                weights[key].remainder = remainders[key]


@contextmanager
def merged(weights: Mapping[str, Weight], deltas: Mapping[str, Delta], *, keep: bool = True) -> Iterator[None]:
    with reverting(weights, deltas, keep=keep):
        merge(weights, deltas)
        yield
