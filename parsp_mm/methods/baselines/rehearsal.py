"""Baselines that train every weight and see old rows again."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.baselines.full import Full
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.updates import Backward, summed
from parsp_mm.registry import register_method


@register_method("multitask")
@dataclass(frozen=True, kw_only=True)
class Multitask(Full):
    """The upper bound: every task trains on all rows so far, so the last one is joint training."""

    replay: float = 1.0


@register_method("er-res")
@dataclass(frozen=True, kw_only=True)
class ReservoirReplay(Full):
    """Chaudhry et al. 2019: each step also trains on a batch from a reservoir of old rows."""

    buffer_rows: int = 2000
    """The size of the reservoir."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "buffer_rows")
        require(not self.replay, "this method has its own buffer; set buffer_rows, not replay")

    @property
    def reservoir(self) -> int:
        return self.buffer_rows


@register_method("a-gem")
@dataclass(frozen=True, kw_only=True)
class AveragedGem(ReservoirReplay):
    """Chaudhry et al. 2019: a gradient loses the part of it that would raise the loss on a batch of old rows."""

    def rehearse(
        self, backward: Backward, rows: list[Encoded], old: list[Encoded], parameters: Sequence[nn.Parameter]
    ) -> Tensor:
        backward(old)
        reference = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        loss = backward(rows)
        pairs = [
            (parameter.grad, other)
            for parameter, other in zip(parameters, reference, strict=True)
            if parameter.grad is not None and other is not None
        ]
        overlap = summed(own.flatten() @ other.flatten() for own, other in pairs)
        energy = summed(other.flatten() @ other.flatten() for _, other in pairs)
        share = (overlap.clamp(max=0) / energy).nan_to_num(0.0)
        for own, other in pairs:
            own.addcmul_(other, -share.to(own.device))
        return loss
