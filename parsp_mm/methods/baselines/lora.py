"""Sequential LoRA through peft: each task trains a fresh adapter, which is then merged."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.baselines.through_peft import PeftUpdate
from parsp_mm.methods.method import Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


def low_rank_weights(backbone: Backbone, rank: int) -> int:
    """The size of a pair of factors of this rank on every matrix."""
    return rank * sum(matrix.rows + matrix.columns for block in backbone.blocks for matrix in block.matrices)


@register_method("lora")
@dataclass(frozen=True, kw_only=True)
class Lora(Method):
    """On every FFN and attention matrix of the decoder."""

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0

    reference_lr = 1e-3
    lr_exponent = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rank", "alpha")
        require(0 <= self.dropout < 1, f"dropout must be from 0 to below 1, not {self.dropout}")

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        return low_rank_weights(backbone, self.rank)

    def begin(self, lesson: Lesson) -> Update:
        return _LoraUpdate(self, lesson.adapter)


@register_method("o-lora")
@dataclass(frozen=True, kw_only=True)
class OrthogonalLora(Lora):
    """O-LoRA (Wang et al. 2023): a penalty keeps each task's input directions off those of the earlier ones."""

    alpha: float = 32.0
    dropout: float = 0.1
    orthogonality: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.orthogonality >= 0, f"orthogonality must not be negative, not {self.orthogonality}")

    def begin(self, lesson: Lesson) -> Update:
        earlier = list(lesson.earlier_deltas())
        old = {key: torch.cat([deltas[key].values for deltas in earlier]) for key in (earlier[0] if earlier else ())}
        return _OrthogonalUpdate(self, lesson.adapter, old)


class _LoraUpdate(PeftUpdate):
    def __init__(self, settings: Lora, backbone: Backbone) -> None:
        super().__init__(backbone)
        self._settings = settings

    def config(self, target_modules: str) -> Any:
        import peft

        return peft.LoraConfig(
            r=self._settings.rank,
            lora_alpha=self._settings.alpha,  # type: ignore[arg-type]
            lora_dropout=self._settings.dropout,
            target_modules=target_modules,
            fan_in_fan_out=self.is_transposed,
        )

    def deltas(self) -> dict[str, Delta]:
        return {
            key: Delta(
                left=layer.lora_B["default"].weight.detach().cpu().float() * layer.scaling["default"],
                values=layer.lora_A["default"].weight.detach().cpu().float(),
            )
            for key, layer in self.layers.items()
        }


class _OrthogonalUpdate(_LoraUpdate):
    def __init__(self, settings: OrthogonalLora, backbone: Backbone, old: dict[str, Tensor]) -> None:
        super().__init__(settings, backbone)
        self._weight = settings.orthogonality
        self._old = {key: directions.to(backbone.weights[key].values.device) for key, directions in old.items()}

    def penalty(self) -> Tensor | float:
        # Absolute values, as in the authors' code; their paper has squares.
        overlaps = (old @ self.layers[key].lora_A["default"].weight.T for key, old in self._old.items())
        return self._weight * sum(overlap.abs().sum() for overlap in overlaps)
