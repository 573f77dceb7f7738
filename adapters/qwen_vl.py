from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from parsp_mm import Convention, VisionAdapter, register_adapter
from parsp_mm.model.media_adapter import Part
from parsp_mm.model.vision_adapter import Pictures, Videos

from .qwen import QwenHybrid, QwenMoe

JSON_BOX = '```json\n[\n\t{"bbox_2d": <numbers>, "label": <label>}\n]\n```'
JSON_POINT = JSON_BOX.replace("bbox_2d", "point_2d")
POINT_PROMPT = "Point to the part to use to <phrase>, and output its coordinates in JSON format."


def with_size_first(options: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's own `min_pixels` and `max_pixels` would overrule the `size` that a user asks for."""
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    return {names[edge]: int(pixels) for edge, pixels in options.get("size", {}).items() if edge in names} | {**options}


class _QwenVision(VisionAdapter):
    parts: ClassVar[tuple[type[Part], ...]] = (Pictures, Videos)
    frozen_encoders: tuple[str, ...] = ("model.visual",)

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return super().load_processor(name, with_size_first(options))

    def seen_size(self, size: tuple[int, int]) -> tuple[int, int]:
        if size not in self._seen_sizes:
            # Asked of the processor, whose limits can be set in several ways.
            images, blank = self.processor.image_processor, torch.zeros(3, size[1], size[0], dtype=torch.uint8)
            _, height, width = images([blank], input_data_format="channels_first")["image_grid_thw"][0]
            self._seen_sizes[size] = int(width) * images.patch_size, int(height) * images.patch_size
        return self._seen_sizes[size]

    def grid_by_size(self, size: tuple[int, int]) -> tuple[int, int]:
        images, (width, height) = self.processor.image_processor, self.seen_size(size)
        side = images.patch_size * images.merge_size
        return width // side, height // side

    @cached_property
    def _seen_sizes(self) -> dict[tuple[int, int], tuple[int, int]]:
        return {}


@register_adapter("qwen2_vl")
class Qwen2Vl(_QwenVision):
    """Places run from 0 to 1000."""

    grounding = Convention(
        prompt="Give the bounding box of <|object_ref_start|><phrase><|object_ref_end|>.",
        numbers="(#,#),(#,#)",
        answer="<|object_ref_start|><phrase><|object_ref_end|><|box_start|><numbers><|box_end|>",
    )
    affordance = Convention(prompt="Point to the part to use to <phrase>, as (x,y) from 0 to 1000.", numbers="(#,#)")


@register_adapter("qwen2_5_vl")
class Qwen25Vl(_QwenVision):
    """Places are pixels of the resized image."""

    grounding = Convention(
        prompt="Locate <phrase> in this image and output the bbox coordinates in JSON format.",
        numbers="[#, #, #, #]",
        answer=JSON_BOX,
        scale="resized",
    )
    affordance = Convention(prompt=POINT_PROMPT, numbers="[#, #]", answer=JSON_POINT, scale="resized")


@register_adapter("qwen3_vl", "qwen3_vl_moe")
class Qwen3Vl(_QwenVision, QwenMoe):
    """Places run from 0 to 1000. Image features also enter after the first layers (deepstack)."""

    grounding = Convention(
        prompt='Locate every object that matches the description "<phrase>" in the image. '
        "Report bbox coordinates in JSON format.",
        numbers="[#, #, #, #]",
        answer=JSON_BOX,
    )
    affordance = Convention(prompt=POINT_PROMPT, numbers="[#, #]", answer=JSON_POINT)

    def features_from(self, given: Mapping[str, Any], at: Tensor) -> dict[str, Tensor]:
        return super().features_from(given, at) | {"deepstack": torch.stack(given["deepstack_visual_embeds"], dim=1)}

    def decoder_arguments(self, features: dict[str, Tensor], is_medium: Tensor) -> dict[str, Any]:
        return {"visual_pos_masks": is_medium, "deepstack_visual_embeds": list(features["deepstack"].unbind(1))}


@register_adapter("qwen3_5", "qwen3_5_moe")
class QwenHybridWithVision(_QwenVision, QwenHybrid):
    """Places run from 0 to 1000."""

    is_text_first = True
    grounding = Qwen3Vl.grounding
    affordance = Qwen3Vl.affordance
