from parsp_mm import Adapter, register_adapter


@register_adapter("phi3")
class Phi3(Adapter):
    """Fused projections."""

    attn_in = ("self_attn.qkv_proj",)
    mlp_in = ("mlp.gate_up_proj",)
