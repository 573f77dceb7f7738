from parsp_mm import Adapter, register_adapter


@register_adapter("mixtral")
class OnlyRoutedExperts(Adapter):
    """Every layer's FFN is routed experts."""

    mlp_out = None
    routed_experts = "mlp.experts"


@register_adapter("olmoe")
class Olmoe(OnlyRoutedExperts):
    # Queries and keys are normalised over all heads at once, so a head's rows are not its own.
    attn_in = ()
