from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from parsp_mm import Adapter, SpeechAdapter, register_adapter
from parsp_mm.data.media.sounds import MAX_SECONDS
from parsp_mm.model.speech_adapter import Sounds

from .audio_marker import FLATTEN
from .recent import OnRecentTransformers


@register_adapter("granite")
class Granite(Adapter):
    """Blocks and logits are scaled."""

    @property
    def residual_multiplier(self) -> float:
        return float(self.config.residual_multiplier)

    @property
    def logit_scale(self) -> float:
        return 1 / float(self.config.logits_scaling)


@register_adapter("granitemoehybrid")
class Granite4(Granite):
    """The shared FFN learns. Mamba layers offer only that."""

    mlp_in = ("shared_mlp.input_linear",)
    mlp_out = "shared_mlp.output_linear"

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        # Mamba carries a state from one position to the next.
        self.shares_prefixes = all(layer.mamba is None for layer in model.get_decoder().layers)

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        experts = {"routed_experts": "block_sparse_moe.experts"} if layer.has_experts else {}
        return experts | ({} if layer.mamba is None else {"attn_out": None})


class _BareSounds(Sounds):
    def arguments(self, path: str | Path) -> dict[str, Any]:
        return {"audio": super().arguments(path)["audio"]}


@register_adapter("granite_speech")
class GraniteSpeech(SpeechAdapter, Granite, OnRecentTransformers):
    """The checkpoints without a LoRA of their own."""

    parts = (_BareSounds,)
    frozen_encoders = ("model.encoder", "model.projector")

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        processor = super().load_processor(name, options)
        # Its template takes plain text, into which the user is to type the marker.
        if "audio" not in (template := processor.chat_template or processor.tokenizer.chat_template or "audio").lower():
            processor.chat_template = FLATTEN + template
        return processor

    @property
    def rate(self) -> int:
        return int(self.processor.audio_processor.sampling_rate)

    @property
    def max_seconds(self) -> float:
        return MAX_SECONDS
