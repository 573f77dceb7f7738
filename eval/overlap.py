"""The overlap of two tasks' top units, and what it must be read against."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Scores = Sequence[Tensor]
"""Of one task and one kind of unit: for each layer, [rows, units]."""

CONFIDENCE = 0.95


def top_count(units: int, share: float) -> int:
    return max(1, round(share * units))


def top_units(scores: Tensor, share: float) -> Tensor:
    """True for the top share along the last axis."""
    best = scores.topk(top_count(scores.shape[-1], share), dim=-1, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)


def chance(widths: Sequence[int], share: float) -> float:
    """Of independent random sets of the same sizes: their expected intersection over their expected union."""
    shared = sum(top_count(units, share) ** 2 / units for units in widths)
    return shared / (2 * sum(top_count(units, share) for units in widths) - shared)


def ious(first: Scores, second: Scores, share: float, weights: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """[draws, 1 + layers]: over all layers, then in each. `weights` are each side's [draws, rows]."""
    weights = weights or (torch.ones(1, len(first[0])), torch.ones(1, len(second[0])))
    counts = []
    for one, other in zip(first, second, strict=True):
        mine, theirs = top_units(weights[0] @ one, share), top_units(weights[1] @ other, share)
        counts.append(torch.stack([(mine & theirs).sum(dim=-1), (mine | theirs).sum(dim=-1)]))
    by_layer = torch.stack(counts, dim=-1)
    shared, either = torch.cat([by_layer.sum(dim=-1, keepdim=True), by_layer], dim=-1)
    return torch.div(shared.double(), either)


@dataclass(frozen=True)
class Band:
    """Each a list: over all layers, then in each."""

    value: list[float]
    low: list[float]
    high: list[float]

    @classmethod
    def around(cls, value: Tensor, draws: Tensor, least: float = 0.0) -> "Band":
        tails = torch.tensor([(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], dtype=draws.dtype)
        low, high = (value + draws.quantile(tails, dim=0) - draws.mean(dim=0)).clamp(least, 1)
        return cls(value.tolist(), low.tolist(), high.tolist())


def overlap(first: Scores, second: Scores, share: float, draws: int, generator: torch.Generator) -> Band:
    """With a bootstrap over each task's rows. Resampling adds noise, which lowers any overlap, so it is recentred."""
    mine, theirs = (_resampled(len(scores[0]), draws, generator) for scores in (first, second))
    return Band.around(ious(first, second, share)[0], ious(first, second, share, (mine, theirs)))


def change(
    before: Sequence[Scores], after: Sequence[Scores], share: float, draws: int, generator: torch.Generator
) -> Band:
    """Of two tasks' overlap. Both sides are resampled alike, since they have the same rows."""
    (first, second), (later_first, later_second) = before, after
    weights = _resampled(len(first[0]), draws, generator), _resampled(len(second[0]), draws, generator)
    value, drawn = (
        ious(later_first, later_second, share, own) - ious(first, second, share, own) for own in (None, weights)
    )
    return Band.around(value[0], drawn, least=-1.0)


def ceiling(scores: Scores, share: float, draws: int, generator: torch.Generator) -> Band:
    """Between random halves of one task's rows. It errs low, since each side has only half the rows."""
    rows = len(scores[0])
    is_first = torch.rand(draws, rows, generator=generator).argsort(dim=1) < rows // 2
    found = ious(scores, scores, share, (is_first.float(), (~is_first).float()))
    return Band.around(found.mean(dim=0), found)


def _resampled(rows: int, draws: int, generator: torch.Generator) -> Tensor:
    drawn = torch.randint(rows, (draws, rows), generator=generator)
    return torch.zeros(draws, rows).scatter_add(1, drawn, torch.ones(draws, rows))
