from copy import deepcopy
from typing import Any

import transformers

from parsp_mm import SpeechAdapter, register_adapter
from parsp_mm.model.speech_adapter import Sounds
from parsp_mm.model.vision_adapter import Pictures, Videos

from .qwen_vl import Qwen25Vl, with_size_first
from .recent import OnRecentTransformers


@register_adapter("qwen2_audio")
class Qwen2Audio(SpeechAdapter):
    """Clips of up to 30 s."""

    frozen_encoders = ("model.audio_tower", "model.multi_modal_projector")


@register_adapter("qwen2_5_omni", "qwen2_5_omni_thinker")
class OmniThinker(SpeechAdapter, Qwen25Vl, OnRecentTransformers):
    """Only the thinker of Qwen2.5-Omni is loaded and exported. A video is seen, not heard."""

    parts = (Sounds, Pictures, Videos)
    auto_class = "Qwen2_5OmniThinkerForConditionalGeneration"
    frozen_encoders = ("model.audio_tower", "model.visual")

    @classmethod
    def build(cls, config: Any) -> Any:
        return getattr(transformers, cls.auto_class)(getattr(config, "thinker_config", config))

    @classmethod
    def load_processor(cls, name: str, options: Any) -> Any:
        return transformers.Qwen2_5OmniProcessor.from_pretrained(name, **with_size_first(deepcopy(options)))
