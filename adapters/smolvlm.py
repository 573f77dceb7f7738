import math
from functools import cached_property

from parsp_mm import VisionAdapter, register_adapter
from parsp_mm.data.media.boxes import DEFAULT_BOX, Convention
from parsp_mm.data.media.coverage import CoverageMap

# A coarser map says less than four digits do, and a finer one is too long an answer.
MAPPED_SIDES = range(6, 13)


@register_adapter("idefics3", "smolvlm")
class SmolVlm(VisionAdapter):
    """SmolVLM and Idefics3. They have no way of their own to write places."""

    frozen_encoders = ("model.vision_model", "model.connector")
    # Splitting makes up to 17 tiles of one picture.
    processor_defaults = {"do_image_splitting": False}  # noqa: RUF012
    short_answer = "\nGive a very brief answer."

    @cached_property
    def grounding(self) -> Convention:  # type: ignore[override]
        """A map, where a picture is one square of tokens and each digit is a token."""
        side = math.isqrt(getattr(self.processor, "image_seq_len", 0))
        can_map = (
            side in MAPPED_SIDES
            and self.grid(side**2)
            and not self.processor.image_processor.do_image_splitting
            and self.processor.tokenizer.tokenize("0099") == list("0099")
        )
        return CoverageMap(side=side) if can_map else DEFAULT_BOX

    def grid(self, placeholders: int) -> tuple[int, int] | None:
        side = math.isqrt(placeholders)
        return (side, side) if placeholders == self.processor.image_seq_len == side**2 else None


@register_adapter("smolvlm-centred")
class SmolVlmCentred(SmolVlm):
    """Writes a box as four digits."""

    grounding = DEFAULT_BOX
