from typing import Any

from torch import nn

from parsp_mm import Adapter, register_adapter


@register_adapter("lfm2")
class Lfm2(Adapter):
    """Layers with a convolution offer only their FFN."""

    final_norm = "embedding_norm"
    mlp_norm = "ffn_norm"
    mlp_in = ("feed_forward.w1", "feed_forward.w3")
    mlp_out = "feed_forward.w2"
    shares_prefixes = False

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        return {"attn_out": "self_attn.out_proj" if hasattr(layer, "self_attn") else None}
