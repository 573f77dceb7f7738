from parsp_mm import Adapter, register_adapter


@register_adapter("glm4")
class Glm4(Adapter):
    """A norm after each block, and one matrix for gate and up."""

    attn_post_norm = "post_self_attn_layernorm"
    mlp_in = ("mlp.gate_up_proj",)
    mlp_post_norm = "post_mlp_layernorm"
