"""GPCNS (Yang et al. 2024): protect the span of earlier tasks' gradients, alone or merged with a feature space."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from parsp_mm.errors import require_positive
from parsp_mm.methods.baselines.projection import Thresholded
from parsp_mm.methods.baselines.trgp import Trusting
from parsp_mm.methods.method import NULL_SPACE
from parsp_mm.protection.spans import Seen, Spans, State, count_within, folded, split, strengths
from parsp_mm.registry import register_method


@register_method("gpcns")
@dataclass(frozen=True, kw_only=True)
class Gpcns(Thresholded):
    """It protects the span of earlier tasks' gradients."""

    alpha: float | None = 5.0
    """None: no scaling, so the projector is hard."""
    gradient_rows: int | None = 64
    """One batch, as in the authors' code. None: summed over all of the task's rows."""
    incremental: bool = True
    """False: keep the whole stack, which grows with every task and gives the same projector."""

    uses_inputs = False
    uses_gradients = True
    cut_power: ClassVar[int] = 1
    """The merged spectrum is cut by the sum of its singular values to this power."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "alpha", "gradient_rows")

    @property
    def promises(self) -> tuple[str, ...]:
        return (NULL_SPACE,) if self.alpha is None else ()

    def new_memory(self) -> Spans:
        return replace(super().new_memory(), gradient_rows=self.gradient_rows)

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        stack, factor = self._appended(state.get("gradients"), seen.gradients)
        directions, values = split(factor)
        kept, merged = self._merge(state, seen, directions[:, : count_within(values, self.share(seen))])
        directions, values = split(merged)
        count = count_within(values**self.cut_power, self.share(seen))
        kept |= {"gradients": stack, "basis": directions[:, :count]}
        if self.alpha is not None and seen.earlier_tasks:
            kept["strength"] = strengths(values[:count], self.alpha)
        return kept

    def _merge(self, state: Mapping[str, Tensor], seen: Seen, directions: Tensor) -> tuple[State, Tensor]:
        """What to keep for the next task, and the folded columns that the projector is cut from."""
        bases, factor = self._appended(state.get("bases"), directions)
        return {"bases": bases}, factor

    def _appended(self, old: Tensor | None, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The form to store, and the folded one."""
        stack = columns if old is None else torch.cat([old, columns], dim=1)
        factor = folded(stack)
        return factor if self.incremental else stack, factor


@dataclass(frozen=True, kw_only=True)
class Merger(Gpcns):
    """Algorithm 1."""

    alpha: float | None = 1.5

    uses_inputs = True


@register_method("gpm+gpcns")
@dataclass(frozen=True, kw_only=True)
class GpmWithGpcns(Merger):
    """The merger of both, by Algorithm 1 of the GPCNS supplement."""

    def _merge(self, state: Mapping[str, Tensor], seen: Seen, directions: Tensor) -> tuple[State, Tensor]:
        features = self.extended(state.get("features"), seen)
        return {"features": features}, folded(directions, features)


@register_method("sgp+gpcns")
@dataclass(frozen=True, kw_only=True)
class SgpWithGpcns(Merger):
    """As in the authors' code, each task adds its strongest inputs whole, and the merger alone sets the strengths."""

    def _merge(self, state: Mapping[str, Tensor], seen: Seen, directions: Tensor) -> tuple[State, Tensor]:
        features, factor = self._appended(state.get("features"), self.extended(None, seen))
        return {"features": features}, folded(directions, factor)


@register_method("trgp+gpcns")
@dataclass(frozen=True, kw_only=True)
class TrgpWithGpcns(Trusting, GpmWithGpcns):
    """The merger of both. Like `trgp`, it needs the task id."""

    alpha: float | None = 1.5

    cut_power = 2

    def _merge(self, state: Mapping[str, Tensor], seen: Seen, directions: Tensor) -> tuple[State, Tensor]:
        kept, merged = super()._merge(state, seen, directions)
        return kept | self.own_directions(state, kept["features"], seen), merged
