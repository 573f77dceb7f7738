"""A weight as methods see it: a matrix, out x in, whose exact value may be more than its own type can hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from parsp_mm.model.room import put_aside


@cache
def has_bfloat16() -> bool:
    """A CPU without it is ten times slower in it than in fp32."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def shape_of(parameter: Tensor) -> torch.Size:
    """A quantised one is stored as a column of bytes."""
    return torch.Size(getattr(parameter, "quant_state", parameter).shape)


@dataclass(frozen=True, eq=False)
class Remainder:
    """The exact value less the stored one, in fp32, on those rows and columns that have any."""

    values: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    rows: Tensor = field(default_factory=lambda: torch.arange(0))
    columns: Tensor = field(default_factory=lambda: torch.arange(0))
    _copies: dict[object, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, whole: Tensor) -> Self:
        flat = whole.reshape(len(whole), -1)
        rows, columns = (flat.ne(0).any(dim=axis).nonzero().flatten() for axis in (1, 0))
        values = flat if (len(rows), len(columns)) == flat.shape else flat[rows[:, None], columns]
        return cls(put_aside(values), rows.cpu(), columns.cpu())

    def whole(self, shape: torch.Size, device: torch.device | str = "cpu") -> Tensor:
        if self.values.numel() == shape.numel():
            return self.values.to(device, copy=True).view(shape)
        whole = torch.zeros(shape, device=device)
        whole.view(len(whole), -1)[self.rows[:, None].to(device), self.columns.to(device)] = self.values.to(device)
        return whole

    def added_to(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        dtype = torch.float32 if inputs.is_cpu and not has_bfloat16() else inputs.dtype
        if (place := (inputs.device, dtype)) not in self._copies:
            self._copies[place] = [self.values.to(*place), self.rows.to(inputs.device), self.columns.to(inputs.device)]
        values, rows, columns = self._copies[place]
        read = inputs if len(columns) == inputs.shape[-1] else inputs.index_select(-1, columns)
        with torch.autocast(inputs.device.type, enabled=False):
            added = nn.functional.linear(read.to(dtype), values).to(outputs.dtype)
        return outputs + added if len(rows) == outputs.shape[-1] else outputs.index_add(-1, rows, added)


@dataclass(eq=False)
class Weight:
    parameter: nn.Parameter
    transposed: bool = False
    """Stored as in x out."""
    remainder: Remainder | None = None
    """None: what a change loses to rounding is gone."""

    def orient(self, stored: Tensor) -> Tensor:
        """Between the stored layout and out x in, either way."""
        return stored.T if self.transposed else stored

    @property
    def values(self) -> Tensor:
        """Out x in. It may be a copy; `put` and `add` change the weight."""
        return self.orient(self.parameter.data)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def algebra_device(self) -> torch.device:
        """Where to factorise what belongs to this weight. Apple's GPUs have neither fp64 nor eigh."""
        return torch.device("cpu") if self.parameter.device.type == "mps" else self.parameter.device

    @property
    def has_remainder(self) -> bool:
        return self.remainder is not None and self.remainder.values.numel() > 0

    def exact(self, device: torch.device | str = "cpu") -> Tensor:
        """A copy in fp32."""
        values = self.values.to(device, torch.float32, copy=True)
        return (
            values.add_(self.remainder.whole(self.shape, device)) if self.remainder and self.has_remainder else values
        )

    def put(self, where: Any, values: Tensor) -> None:
        self.values[where] = values.to(self.parameter.device, self.parameter.dtype)

    def add(self, where: Any, change: Tensor) -> None:
        """The change is on the weight's device."""
        if self.remainder is None:
            return self.put(where, self.values[where].float() + change)
        total = self.total(change.device)
        total[where] += change
        self.set_total(total)

    def total(self, device: torch.device) -> Tensor:
        """A copy of what changes are added to."""
        return self.exact(device)

    def set_total(self, total: Tensor) -> None:
        """It is used up."""
        self.put(..., total)
        if self.remainder is not None:
            self.remainder = Remainder.of(total.sub_(self.values))

    def hook(self) -> Callable[..., Tensor]:
        """For the weight's linear layer. It is a function, so that a copy of the model does not copy the weight."""

        def add_remainder(_: nn.Module, args: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            return self.remainder.added_to(outputs, args[0]) if self.remainder and self.has_remainder else outputs

        return add_remainder


class Kernel(Weight):
    """A convolution's, as a matrix over patches: out x (in * height * width)."""

    def orient(self, stored: Tensor) -> Tensor:
        return stored.view(len(stored), -1)
