from parsp_mm import Adapter, register_adapter


@register_adapter("mixtral")
class OnlyRoutedExperts(Adapter):
    """Every layer's FFN is routed experts."""

    mlp_out = None
    routed_experts = "mlp.experts"
