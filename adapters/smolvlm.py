import math

from parsp_mm import VisionAdapter, register_adapter
from parsp_mm.data.media.boxes import BOX_IN_HALVES


@register_adapter("idefics3", "smolvlm")
class SmolVlm(VisionAdapter):
    """SmolVLM and Idefics3. They have no way of their own to write places."""

    frozen_encoders = ("model.vision_model", "model.connector")
    # Splitting makes up to 17 tiles of one picture.
    processor_defaults = {"do_image_splitting": False}  # noqa: RUF012
    short_answer = "\nGive a very brief answer."

    def grid(self, placeholders: int) -> tuple[int, int] | None:
        side = math.isqrt(placeholders)
        return (side, side) if placeholders == self.processor.image_seq_len == side**2 else None


@register_adapter("smolvlm-halves")
class SmolVlmInHalves(SmolVlm):
    """Writes a box from coarse to fine."""

    grounding = BOX_IN_HALVES
