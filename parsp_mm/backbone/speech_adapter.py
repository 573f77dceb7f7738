"""The adapter of a model that listens."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parsp_mm.backbone.media_adapter import MediaAdapter
from parsp_mm.data import Example
from parsp_mm.errors import require
from parsp_mm.media.sounds import load_sound, sample_count, sound_file


class SpeechAdapter(MediaAdapter):
    medium = "audio"

    @property
    def rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @property
    def max_seconds(self) -> float:
        """Beyond which the processor would cut a clip without a word."""
        return float(self.processor.feature_extractor.chunk_length)

    def load(self, path: str | Path) -> Any:
        return load_sound(path, self.rate)

    def shape(self, path: str | Path) -> Hashable:
        count = sample_count(path, self.rate)
        require(
            count <= self.max_seconds * self.rate,
            f"{path} lasts {count / self.rate:.1f} s, and this model hears at most {self.max_seconds:g} s. "
            "Split it, or leave such clips out with max_seconds.",
        )
        return count

    def process(self, text: str, content: Any) -> Mapping[str, Any]:
        special = self.prompter.adds_special_tokens(text)
        inputs: Mapping[str, Any] = self.processor(
            text=[text], audio=[content], sampling_rate=self.rate, add_special_tokens=special, return_tensors="pt"
        )
        return inputs

    def media_probes(self) -> list[Example]:
        rate = 16_000
        times = np.arange(rate) / rate
        rising, steady = (sound_file(0.5 * np.sin(phase), rate) for phase in (4000 * times**2, 2000 * times[:9000]))
        return [
            Example("What is this?", "A tone.", audio=rising),
            Example("Is it loud?", "Not very.", audio=rising),
            Example("Which way does it go?", "Nowhere.", audio=steady),
        ]
