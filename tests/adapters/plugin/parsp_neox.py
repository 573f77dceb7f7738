from parsp_mm import Adapter


class GptNeoX(Adapter):
    """A parallel residual, and query, key and value interleaved by head."""

    final_norm = "final_layer_norm"
    attn_in = ("attention.query_key_value",)
    attn_out = "attention.dense"
    interleaved_qkv = True
    mlp_in = ("mlp.dense_h_to_4h",)
    mlp_out = "mlp.dense_4h_to_h"

    @property
    def mlp_norm(self):
        return None if self.config.use_parallel_residual else "post_attention_layernorm"
