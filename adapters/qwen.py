from typing import Any

from torch import nn

from parsp_mm import Adapter, register_adapter


@register_adapter("qwen2", "qwen3")
class Qwen(Adapter):
    """The standard layout. Qwen2.5 is of type qwen2."""


@register_adapter("qwen2_moe", "qwen3_moe")
class QwenMoe(Adapter):
    """Where a layer has a shared expert, that one learns; elsewhere the routed experts do."""

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        if not hasattr(layer.mlp, "experts"):
            return {}
        if not hasattr(layer.mlp, "shared_expert"):
            return {"routed_experts": "mlp.experts", "mlp_out": None}
        return {
            "routed_experts": "mlp.experts",
            "mlp_in": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
            "mlp_out": "mlp.shared_expert.down_proj",
            "mlp_scale_gate": "mlp.shared_expert_gate",
        }


@register_adapter("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
class QwenHybrid(QwenMoe):
    """Layers with linear attention offer only their FFN."""

    # Linear attention carries a state from one position to the next.
    shares_prefixes = False
    unloaded_layers = ("mtp_num_hidden_layers",)

    def layer_fields(self, layer: nn.Module) -> dict[str, Any]:
        return super().layer_fields(layer) | ({} if hasattr(layer, "self_attn") else {"attn_out": None})
