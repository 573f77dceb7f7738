from parsp_mm import VisionAdapter, register_adapter


@register_adapter("llava")
class Llava(VisionAdapter):
    """Around any registered decoder. It has no way of its own to write places."""

    frozen_encoders = ("model.vision_tower", "model.multi_modal_projector")
    holds_any_decoder = True

    @property
    def logit_cap(self) -> None:
        """This class never applies the cap that its decoder's config may name."""
        return None
