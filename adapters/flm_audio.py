from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from parsp_mm import SpeechAdapter, register_adapter
from parsp_mm.data.media.sounds import MAX_SECONDS, sample_count
from parsp_mm.model.speech_adapter import Sounds

from .flm_audio_model import MODEL_TYPE, FlmProcessor


class _Codes(Sounds):
    def count(self, path: str | Path) -> int:
        # Counted, since this processor runs the codec.
        return int(self.adapter.processor.steps(sample_count(path, self.adapter.rate)))

    def placeholders_in(self, inputs: Mapping[str, Any]) -> Tensor:
        silence = self.adapter.config.mm_token_info["aud_pad_token_id"]
        is_heard: Tensor = (inputs["listen_ids"][0] != silence).any(dim=1)
        return is_heard.nonzero().flatten()


@register_adapter(MODEL_TYPE)
class FlmAudio(SpeechAdapter):
    """Words and Mimi's codes are summed on one time axis. The model listens, and answers in text."""

    frozen_encoders = ("model.embed_tokens",)
    parts = (_Codes,)
    serves_media = False

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return FlmProcessor.from_pretrained(name, options)

    @property
    def logit_scale(self) -> float:
        return float(self.config.logit_scale)

    @property
    def rate(self) -> int:
        return int(self.processor.codec.config.sampling_rate)

    @property
    def max_seconds(self) -> float:
        return MAX_SECONDS
