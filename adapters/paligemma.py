from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parsp_mm import Convention, VisionAdapter, register_adapter
from parsp_mm.data.media.boxes import Box, Size
from parsp_mm.model.vision_adapter import Pictures

from .recent import OnRecentTransformers

# The checkpoints have none. Pictures come first, and a prompt ends with a new line.
TEMPLATE = (
    "{% for turn in messages %}{% for part in turn.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    "{{ bos_token }}{% for turn in messages %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
)


@dataclass(frozen=True, kw_only=True)
class DownFirst(Convention):
    """y1, x1, y2, x2"""

    def write(self, box: Box, phrase: str, size: Size, seen: Size) -> str:
        return super().write(_transposed(box), phrase, size[::-1], seen[::-1])

    def read(self, text: str, size: Size, seen: Size) -> Box | None:
        box = super().read(text, size[::-1], seen[::-1])
        return box and _transposed(box)


def _transposed(box: Box) -> Box:
    return box[1], box[0], box[3], box[2]


class _PaliPictures(Pictures):
    def count(self, path: str | Path) -> int:
        return int(self.adapter.processor.image_seq_length)


@register_adapter("paligemma")
class PaliGemma(VisionAdapter, OnRecentTransformers):
    """PaliGemma 1 and 2. Picture and prompt all attend to each other."""

    parts = (_PaliPictures,)
    frozen_encoders = ("model.vision_tower", "model.multi_modal_projector")
    holds_any_decoder = True
    shares_prefixes = prompts_are_causal = False
    grounding = DownFirst(
        prompt="detect <phrase>", numbers="<loc#>" * 4, answer="<numbers> <phrase>", scale=1024, cells=True
    )

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        # A processor that the user loaded has not been through `load_processor`.
        if processor is not None:
            processor.chat_template = processor.chat_template or TEMPLATE

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return super().load_processor(name, {"chat_template": TEMPLATE, **options})

    def for_processor(self, rendered: str) -> str:
        return rendered.replace(self.processor.tokenizer.bos_token, "", 1).removesuffix("\n")

    def exported_template(self, source: str) -> str:
        return f"{{% set text %}}{source}{{% endset %}}{{{{ (text|replace(bos_token, '', 1))[:-1] }}}}"
