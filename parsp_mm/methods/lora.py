"""Sequential LoRA through peft: each task trains a fresh adapter, which is then merged."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from parsp_mm.backbone.adapter import Adapter
from parsp_mm.errors import require, require_positive
from parsp_mm.method import Lesson, Method
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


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

    def begin(self, lesson: Lesson) -> Update:
        return _LoraUpdate(self, lesson.adapter)


class _LoraUpdate(Update):
    def __init__(self, settings: Lora, adapter: Adapter) -> None:
        self._settings = settings
        self._model = adapter.model
        self._matrices = {matrix.module: matrix for block in adapter.blocks for matrix in block.matrices}
        self._layers: dict[str, Any] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        import peft

        # Whole paths, since towers reuse the decoder's names.
        paths = {
            path: self._matrices[module] for path, module in self._model.named_modules() if module in self._matrices
        }
        config = peft.LoraConfig(
            r=self._settings.rank,
            lora_alpha=self._settings.alpha,  # type: ignore[arg-type]
            lora_dropout=self._settings.dropout,
            target_modules="|".join(paths),
            fan_in_fan_out=any(matrix.weight.transposed for matrix in paths.values()),
        )
        wrapped: Any = peft.get_peft_model(self._model, config)
        undo.callback(wrapped.unload)
        self._layers = {matrix.key: self._model.get_submodule(path) for path, matrix in paths.items()}
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    def deltas(self) -> dict[str, Delta]:
        return {
            key: Delta(
                left=layer.lora_B["default"].weight.detach().cpu().float() * layer.scaling["default"],
                values=layer.lora_A["default"].weight.detach().cpu().float(),
            )
            for key, layer in self._layers.items()
        }
