from parsp_mm import register_adapter

from .mixtral import OnlyRoutedExperts


@register_adapter("gpt_oss")
class GptOss(OnlyRoutedExperts):
    """Only attention learns, since the experts have biases."""

    # Its attention has sinks.
    shares_prefixes = False
