from pathlib import Path
from typing import Any

from torch import Tensor, nn

from parsp_mm import Adapter, VisionAdapter, register_adapter
from parsp_mm.model.vision_adapter import Pictures


@register_adapter("gemma2", "gemma3_text")
class Gemma(Adapter):
    """A norm after each block, and soft-capped logits."""

    # The name that Llama gives to the FFN's input norm.
    attn_post_norm = "post_attention_layernorm"
    mlp_norm = "pre_feedforward_layernorm"
    mlp_post_norm = "post_feedforward_layernorm"

    @property
    def logit_cap(self) -> float | None:
        cap: float | None = self.config.final_logit_softcapping
        return cap


class _GemmaPictures(Pictures):
    @property
    def placeholder(self) -> int:
        return int(self.adapter.processor.tokenizer.image_token_id)

    @property
    def spelled(self) -> str:
        soft = self.adapter.processor.tokenizer.image_token
        return str(self.adapter.processor.full_image_sequence.replace(soft * self.count(""), soft))

    def count(self, path: str | Path) -> int:
        return int(self.adapter.processor.image_seq_length)


@register_adapter("gemma3")
class Gemma3WithVision(VisionAdapter, Gemma):
    """A picture's tokens all attend to each other."""

    parts = (_GemmaPictures,)
    frozen_encoders = ("model.vision_tower", "model.multi_modal_projector")
    is_text_first = True
    media_are_causal = False

    @property
    def logit_cap(self) -> None:
        """This class never applies the cap that its config may name."""
        return None

    def model_arguments(self, is_medium: Tensor) -> dict[str, Any]:
        return {"token_type_ids": is_medium.long()}


@register_adapter("gemma4_text", "gemma4_unified_text")
class Gemma4(Gemma):
    """The dense models. Layers may share keys and values, so only what a head writes is its own."""

    attn_in = ()

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        has_own_input = hasattr(layer, "per_layer_input_gate")
        return {"after_blocks": "per_layer_input_gate"} if has_own_input else {"layer_scale": "layer_scalar"}


@register_adapter("gemma4", "gemma4_unified")
class Gemma4WithTowers(Gemma4):
    """The checkpoints that take media too, on text rows."""

    auto_class = "AutoModelForImageTextToText"
