"""O-LoRA (Wang et al. 2023): a penalty keeps each task's input directions off those of the earlier ones."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.errors import require
from parsp_mm.methods.baselines.lora import Lora, LoraUpdate
from parsp_mm.methods.method import Lesson
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update, summed
from parsp_mm.registry import register_method

QUERY_AND_VALUE = ("attn_in.0", "attn_in.2")


@register_method("o-lora")
@dataclass(frozen=True, kw_only=True)
class OrthogonalLora(Lora):
    """O-LoRA (Wang et al. 2023), which penalises overlap with earlier tasks' input directions."""

    alpha: float = 32.0
    dropout: float = 0.1
    orthogonality: float = 0.5
    """The weight of that penalty."""
    norm_penalty: float = 0.0
    """The weight of one on the new pair's norm."""

    takes_encoders = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("orthogonality", "norm_penalty"):
            require(getattr(self, name) >= 0, f"{name} must not be negative, not {getattr(self, name)}")

    def begin(self, lesson: Lesson) -> Update:
        return _OrthogonalUpdate(self, lesson.adapter, list(lesson.earlier_deltas()))


class _OrthogonalUpdate(LoraUpdate):
    _settings: OrthogonalLora

    def __init__(self, settings: OrthogonalLora, backbone: Backbone, earlier: Sequence[Mapping[str, Delta]]) -> None:
        only = [one for one in backbone.matrices if one.key.endswith(QUERY_AND_VALUE)]
        super().__init__(settings, backbone, matrices=only)
        self._old: dict[str, tuple[Tensor, Tensor]] = {}
        for key in (one.key for one in only or backbone.matrices) if earlier else ():
            ups, downs = zip(*((deltas[key].left, deltas[key].values) for deltas in earlier), strict=True)
            device = backbone.weights[key].parameter.device
            self._old[key] = torch.cat(ups, dim=1).to(device), torch.cat(downs).to(device)

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        parameters = super().attach(undo)
        for key, pair in self._old.items() if self._settings.dropout else ():
            _share_dropout(undo, self.layers[key], *pair)
        return parameters

    def penalty(self) -> Tensor:
        def of(key: str, layer: Any) -> Tensor:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            # Absolute values, as in the authors' code; their paper has squares.
            overlap = (self._old[key][1] @ down.T).abs().sum() if key in self._old else 0.0
            cost: Tensor = self._settings.orthogonality * overlap + self._settings.norm_penalty * (
                down.norm() + up.norm()
            )
            return cost

        return summed(of(key, layer) for key, layer in self.layers.items())


def _share_dropout(undo: ExitStack, layer: Any, up: Tensor, down: Tensor) -> None:
    """The earlier pairs are merged, so they have seen the whole input. This adds what dropout would change."""
    noise: list[Tensor] = []

    def add(_: nn.Module, __: object, output: Tensor) -> Tensor:
        return output + (noise.pop().float() @ down.T @ up.T).to(output.dtype) if noise else output

    undo.enter_context(
        layer.lora_dropout["default"].register_forward_hook(lambda _, args, out: noise.append(out - args[0]))
    )
    undo.enter_context(layer.register_forward_hook(add))
