from parsp_mm import Adapter, register_adapter


@register_adapter("llama", "mistral")
class Llama(Adapter):
    """The standard layout."""
