"""In these, queries and keys are normalised over all heads at once, so a head's rows are not its own."""

from parsp_mm import Adapter, register_adapter

from .mixtral import OnlyRoutedExperts


@register_adapter("olmo2", "olmo3")
class Olmo(Adapter):
    """A norm after each block, and none before it."""

    attn_in = ()
    attn_post_norm = "post_attention_layernorm"
    mlp_norm = "mlp"
    mlp_post_norm = "post_feedforward_layernorm"


@register_adapter("olmoe")
class Olmoe(OnlyRoutedExperts):
    """Every layer's FFN is routed experts."""

    attn_in = ()
