"""peft's orthogonal subspace fine-tuning."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from parsp_mm.errors import require, require_installed
from parsp_mm.methods.baselines.through_peft import PeftUpdate
from parsp_mm.methods.method import Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


@register_method("osf")
@dataclass(frozen=True, kw_only=True)
class Osf(Method):
    """Each task trains the weaker singular directions of every matrix, and is then merged."""

    preserved_share: float = 0.5
    """Of a matrix's singular directions, the strongest first."""

    reference_lr = 3e-5
    lr_exponent = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.preserved_share < 1, f"preserved_share must be between 0 and 1, not {self.preserved_share}")

    def check(self, backbone: Backbone) -> None:
        require_installed("peft", "this method")
        require_units(backbone)

    def begin(self, lesson: Lesson) -> Update:
        return _OsfUpdate(self.preserved_share, lesson.adapter)


class _OsfUpdate(PeftUpdate):
    def __init__(self, preserved_share: float, backbone: Backbone) -> None:
        super().__init__(backbone)
        require(not self.is_transposed, "peft's OSF takes linear layers only, and this model has Conv1D")
        self._preserved_share = preserved_share

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        # peft would upcast its factors after it has hooked them, and the new ones would project nothing.
        for parameter in (matrix.weight.parameter for matrix in self._matrices.values()):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.float()
        return super().attach(undo)

    def config(self, target_modules: str) -> Any:
        import peft

        return peft.OSFConfig(effective_rank=self._preserved_share, target_modules=target_modules)

    def deltas(self) -> dict[str, Delta]:
        return {
            key: Delta(values=layer.get_delta_weight("default").detach().cpu().float())
            for key, layer in self.layers.items()
        }
