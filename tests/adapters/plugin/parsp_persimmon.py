from parsp_mm import Adapter


class Persimmon(Adapter):
    """Query, key and value interleaved by head, and an FFN without a gate."""

    final_norm = "final_layernorm"
    attn_in = ("self_attn.query_key_value",)
    attn_out = "self_attn.dense"
    interleaved_qkv = True
    mlp_in = ("mlp.dense_h_to_4h",)
    mlp_out = "mlp.dense_4h_to_h"
