from parsp_mm import VisionAdapter, register_adapter
from parsp_mm.model.vision_adapter import Pictures, Videos


@register_adapter("llava", "internvl", "mistral3")
class Llava(VisionAdapter):
    """Around any registered decoder. It has no way of its own to write places."""

    frozen_encoders = ("model.vision_tower", "model.multi_modal_projector")
    holds_any_decoder = True

    @property
    def logit_cap(self) -> None:
        """This class never applies the cap that its decoder's config may name."""
        return None


@register_adapter("llava_onevision")
class LlavaOnevision(Llava):
    """Pictures and videos. Each picture is tiled as if it were the row's only one."""

    parts = (Pictures, Videos)
