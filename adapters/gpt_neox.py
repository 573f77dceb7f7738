from typing import Any

from torch import nn

from parsp_mm import Adapter, register_adapter


@register_adapter("gpt_neox")
class GptNeoX(Adapter):
    """Query, key and value are interleaved by head, and in most checkpoints both blocks read the layer's input."""

    final_norm = "final_layer_norm"
    attn_in = ("attention.query_key_value",)
    attn_out = "attention.dense"
    interleaved_qkv = True
    mlp_in = ("mlp.dense_h_to_4h",)
    mlp_out = "mlp.dense_4h_to_h"

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        return {"mlp_norm": None} if self.config.use_parallel_residual else {}
