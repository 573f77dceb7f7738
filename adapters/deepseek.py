from typing import Any

from torch import nn

from parsp_mm import Adapter, register_adapter


@register_adapter("deepseek_v3")
class DeepseekV3(Adapter):
    """The shared expert learns. Heads read a common latent, so only what they write is their own."""

    attn_in = ()
    unloaded_layers = ("num_nextn_predict_layers",)

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        if not hasattr(layer.mlp, "experts"):
            return {}
        return {
            "routed_experts": "mlp.experts",
            "mlp_in": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
            "mlp_out": "mlp.shared_experts.down_proj",
        }
