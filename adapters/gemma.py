from parsp_mm import Adapter, register_adapter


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


@register_adapter("gemma3")
class Gemma3WithVision(Gemma):
    """The checkpoints with a vision tower, on text rows."""

    auto_class = "AutoModelForImageTextToText"
    frozen_encoders = ("model.vision_tower", "model.multi_modal_projector")

    @property
    def logit_cap(self) -> None:
        """This class never applies the cap that its config may name."""
        return None
