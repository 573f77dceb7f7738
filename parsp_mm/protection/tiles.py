"""A second moment, kept as square tiles along its diagonal, so that it grows with a matrix's width and no faster."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

WIDEST_TILE = 1024
# Bounds the moment of a layer's routed experts, which are many times wider than an FFN.
MOST_ENTRIES = 2**24
# Keeps a moment of few vectors positive definite.
JITTER = 1e-9


def tiling(width: int) -> tuple[int, int]:
    """How many tiles, and their side."""
    count = math.ceil(width / min(WIDEST_TILE, MOST_ENTRIES // width))
    return count, math.ceil(width / count)


def stored_bytes(width: int) -> int:
    count, side = tiling(width)
    return count * side * (side + 1)


def tiled(columns: Tensor) -> Tensor:
    """[width, n] -> [tiles, side, n]"""
    count, side = tiling(len(columns))
    return pad(columns, (0, 0, 0, count * side - len(columns))).view(count, side, columns.shape[1])


@dataclass(frozen=True)
class Moment:
    tiles: Tensor
    """[tiles, side, side], in fp64, since its weakest directions are the ones that are used."""

    @classmethod
    def of(cls, vectors: Tensor) -> Self:
        parts = tiled(vectors.T.double())
        return cls(parts @ parts.mT)

    @classmethod
    def unpacked(cls, packed: Tensor, scale: Tensor, device: torch.device) -> Self:
        side = math.isqrt(2 * packed.shape[1])
        root = torch.zeros(len(packed), side, side, dtype=torch.float64, device=device)
        root.masked_scatter_(_lower(side, device), packed.to(device).double() * float(scale))
        return cls(root @ root.mT)

    def packed(self) -> tuple[Tensor, Tensor]:
        """Its Cholesky factor in 16 bits, and that factor's scale. Rounding the moment would leave it indefinite."""
        root = self.root()
        entries = root.masked_select(_lower(root.shape[1], root.device)).view(len(root), -1)
        scale = entries.square().mean().sqrt().clamp(min=1e-30).float()
        return (entries / scale).half().cpu(), scale.cpu()

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tiles + other.tiles)

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.tiles * factor)

    @property
    def diagonal(self) -> Tensor:
        return self.tiles.diagonal(dim1=1, dim2=2).flatten()

    @property
    def energy(self) -> float:
        return float(self.diagonal.sum())

    def within(self, mask: Tensor) -> Self:
        """Of the same vectors times this [width, 1] mask."""
        return self if mask.all() else type(self)((self.tiles * tiled(mask)).mul_(tiled(mask).mT))

    def between(self, columns: Tensor) -> Tensor:
        """[columns, columns], with zeros between tiles."""
        side, at = self.tiles.shape[1], columns.to(self.tiles.device)
        tile, place = at // side, at % side
        return self.tiles[tile[:, None], place[:, None], place] * (tile[:, None] == tile)

    def root(self, ridge: float = 0.0) -> Tensor:
        """Lower triangular, with that much energy added to every direction."""
        ridged = self.tiles.clone()
        ridged.diagonal(dim1=1, dim2=2).add_(ridge + JITTER * self.energy + 1e-30)
        root: Tensor = torch.linalg.cholesky(ridged)
        return root


def _lower(side: int, device: torch.device) -> Tensor:
    return torch.ones(side, side, dtype=torch.bool, device=device).tril()
