from parsp_mm import Adapter, register_adapter


@register_adapter("gpt2")
class Gpt2(Adapter):
    """Fused Conv1D attention, and an FFN without a gate."""

    layers = "h"
    final_norm = "ln_f"
    attn_in = ("attn.c_attn",)
    attn_out = "attn.c_proj"
    mlp_norm = "ln_2"
    mlp_in = ("mlp.c_fc",)
    mlp_out = "mlp.c_proj"
