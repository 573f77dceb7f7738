"""What the core knows of a model: matrices, the blocks that they form, and the slices that units own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from parsp_mm.model.weights import Weight

Kind = Literal["ffn", "attention", "encoder"]


def override_forward(undo: ExitStack, module: nn.Module, forward: Callable[..., Tensor]) -> None:
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward


@dataclass(frozen=True, eq=False)
class Matrix:
    key: str
    """Layer and role, as in `3.mlp_in.0`. Stored runs use it, so that a renamed module does not orphan them."""
    source: str
    """Names its input. Matrices that read the same input share one remembered subspace."""
    module: nn.Module
    weight: Weight

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    @property
    def columns(self) -> int:
        return self.weight.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def read(self, inputs: Tensor) -> Tensor:
        """The module's input as [positions, columns]."""
        module = self.module
        if isinstance(module, nn.Conv2d):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            padded = nn.functional.pad(inputs, module._reversed_padding_repeated_twice, mode)
            inputs = nn.functional.unfold(padded, module.kernel_size, module.dilation, 0, module.stride).mT
        return inputs.reshape(-1, self.columns)

    def written(self, outputs: Tensor) -> Tensor:
        """The module's output as [positions, rows]."""
        return (outputs.movedim(1, -1) if isinstance(self.module, nn.Conv2d) else outputs).reshape(-1, self.rows)

    def run(self, inputs: Tensor, values: Tensor) -> Tensor:
        """The module with other weights."""
        if isinstance(self.module, nn.Conv2d):
            maps: Tensor = self.module._conv_forward(inputs, values.view_as(self.weight.parameter), self.module.bias)
            return maps
        return nn.functional.linear(inputs, values, getattr(self.module, "bias", None))


@dataclass(frozen=True, eq=False)
class Slice:
    """Whole rows (axis 0) or whole columns (axis 1) of a matrix."""

    matrix: Matrix
    axis: int
    index: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.index), self.matrix.columns) if self.axis == 0 else (self.matrix.rows, len(self.index))

    def mask(self) -> Tensor:
        """True on the slice; broadcasts against the matrix."""
        line = torch.zeros(self.matrix.shape[self.axis], dtype=torch.bool)
        line[self.index] = True
        return line.unsqueeze(1 - self.axis).to(self.matrix.weight.parameter.device)


@dataclass(frozen=True, eq=False)
class Feed:
    """The rows of an input matrix that each group of neighbouring units reads from."""

    matrix: Matrix
    rows: Tensor
    """[groups, rows of a group]. Most groups are one unit; under grouped-query attention, keys and values are not."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """A layer's FFN or attention: units that each add a vector to the residual stream."""

    layer: int
    kind: Kind
    units: int
    feeds: tuple[Feed, ...]
    """Those of attention are its queries, keys and values, in that order."""
    output: Matrix
    residual: nn.Module
    """The module whose input is the residual stream before this block."""
    post_norm: nn.Module | None = None
    gate: nn.Module | None = None
    """The sigmoid of its output scales the block's."""
    multiplier: float = 1.0

    @property
    def key(self) -> str:
        return f"{self.layer}.{self.kind}"

    @property
    def unit_width(self) -> int:
        return self.output.columns // self.units

    @property
    def matrices(self) -> list[Matrix]:
        return [*dict.fromkeys(feed.matrix for feed in self.feeds), self.output]

    @property
    def size(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices)

    def group_size(self, feed: Feed) -> int:
        return self.units // len(feed.rows)

    def columns_of(self, units: Sequence[int]) -> Tensor:
        return torch.arange(self.output.columns).view(self.units, -1)[list(units)].flatten()

    def slices(self, units: Sequence[int]) -> list[Slice]:
        """What these units free. Shared rows are freed only if every unit that reads them is among them."""
        chosen = torch.zeros(self.units, dtype=torch.bool)
        chosen[list(units)] = True
        rows: dict[Matrix, list[Tensor]] = {}
        for feed in self.feeds:
            whole_groups = chosen.view(len(feed.rows), -1).all(dim=1)
            rows.setdefault(feed.matrix, []).append(feed.rows[whole_groups].flatten())
        slices = [Slice(matrix, 0, torch.cat(parts).sort().values) for matrix, parts in rows.items()]
        slices.append(Slice(self.output, 1, self.columns_of(sorted(units))))
        return [part for part in slices if len(part.index)]
