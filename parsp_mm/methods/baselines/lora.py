"""Sequential LoRA through peft: each task trains a fresh adapter, which is then merged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parsp_mm.errors import require, require_installed, require_positive
from parsp_mm.methods.baselines.through_peft import PeftUpdate
from parsp_mm.methods.method import Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


def low_rank_weights(backbone: Backbone, rank: int) -> int:
    """The size of a pair of factors of this rank on every matrix."""
    return rank * sum(matrix.rows + matrix.columns for block in backbone.places for matrix in block.matrices)


@register_method("lora")
@dataclass(frozen=True, kw_only=True)
class Lora(Method):
    """A fresh peft LoRA on every FFN and attention matrix, merged after each task."""

    rank: int = 8
    """As in peft."""
    alpha: float = 16.0
    """As in peft."""
    dropout: float = 0.0
    """As in peft."""

    reference_lr = 1e-3
    lr_exponent = 0.4
    takes_quantised = takes_encoders = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rank", "alpha")
        require(0 <= self.dropout < 1, f"dropout must be from 0 to below 1, not {self.dropout}")

    def check(self, backbone: Backbone) -> None:
        require_installed("peft", "this method")
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        return low_rank_weights(backbone, self.rank)

    def begin(self, lesson: Lesson) -> Update:
        return LoraUpdate(self, lesson.adapter)


@register_method("wise-ft")
@dataclass(frozen=True, kw_only=True)
class WiseFt(Lora):
    """Wortsman et al. 2022: only a share of each task's update is merged."""

    share: float = 0.5
    """Of the update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.share <= 1, f"share must be above 0 and at most 1, not {self.share}")

    def begin(self, lesson: Lesson) -> Update:
        return LoraUpdate(self, lesson.adapter, self.share)


class LoraUpdate(PeftUpdate):
    def __init__(self, settings: Lora, backbone: Backbone, share: float = 1.0, matrices: Sequence[Matrix] = ()) -> None:
        super().__init__(backbone, matrices)
        self._settings, self._share = settings, share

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
                left=layer.lora_B["default"].weight.detach().cpu().float() * layer.scaling["default"] * self._share,
                values=layer.lora_A["default"].weight.detach().cpu().float(),
            )
            for key, layer in self.layers.items()
        }
