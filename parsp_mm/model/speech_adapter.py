"""The adapter of a model that listens."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from parsp_mm.data.examples import Example
from parsp_mm.data.media.made_up import babble
from parsp_mm.data.media.sounds import load_sound, sample_count, sound_file
from parsp_mm.errors import require
from parsp_mm.model.media_adapter import MediaAdapter, Part

REQUESTS = (
    *("What can be heard?", "Write down the words.", "Is someone talking?", "Describe this recording."),
    *("Transcribe the audio.", "What is this sound?", "Which language is this?", "Is it music?"),
    *("Who is speaking?", "How does the speaker feel?", "Translate it into English.", "Summarise the clip."),
    *("How many voices are there?", "What is being said?", "Is it loud or quiet?", "Where was this recorded?"),
    *("Repeat what you hear.", "What is it about?", "Is there any noise?", "Answer the speaker."),
)


class Sounds(Part):
    kind = "audio"
    fields = ("rate", "max_seconds")

    def shape(self, path: str | Path) -> Hashable:
        rate, most = self.adapter.rate, self.adapter.max_seconds
        count = sample_count(path, rate)
        require(
            count <= most * rate,
            f"{path} lasts {count / rate:.1f} s, and this model hears at most {most:g} s. "
            "Split it, or leave such clips out with max_seconds.",
        )
        return count

    def arguments(self, path: str | Path) -> dict[str, Any]:
        return {"audio": [load_sound(path, self.adapter.rate)], "sampling_rate": self.adapter.rate}

    def probes(self) -> list[Example]:
        rate = 16_000
        times = np.arange(rate) / rate
        rising, steady = (sound_file(0.5 * np.sin(phase), rate) for phase in (4000 * times**2, 2000 * times[:9000]))
        return [
            Example("What is this?", "A tone.", audio=rising),
            Example("Is it loud?", "Not very.", audio=rising),
            Example("Which way does it go?", "Nowhere.", audio=steady),
        ]

    def made_up(self, seed: int) -> Example:
        return Example(REQUESTS[seed % len(REQUESTS)], audio=babble(seed))


class SpeechAdapter(MediaAdapter):
    """For a model that takes clips."""

    parts: ClassVar[tuple[type[Part], ...]] = (Sounds,)

    @property
    def rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @property
    def max_seconds(self) -> float:
        """Beyond which the processor would cut a clip without a word."""
        return float(self.processor.feature_extractor.chunk_length)
