"""Synthetic sounds, for the demos. They are tones and noise, not speech."""

import numpy as np
from numpy.typing import NDArray

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .speech import spoken_or_written

RATE = 16_000
CLIPS_PER_LABEL = 24
LABELS = {"kinds": ("hum", "whistle", "hiss", "clicks"), "glides": ("up", "down"), "rhythms": ("steady", "pulsing")}


@register_format("synthetic-sounds")
def read_synthetic_sounds(source: Source) -> list[Example]:
    """`#kinds`, `#glides` or `#rhythms`. No file is read."""
    from parsp_mm.data.media.sounds import sound_file

    source.check(options=["as_text"], parts=LABELS)
    require(bool(source.part), f"synthetic-sounds: name a part: {', '.join(LABELS)}")
    generator, examples = np.random.default_rng(list(source.part.encode())), []
    for number, label in enumerate(LABELS[source.part] * CLIPS_PER_LABEL):
        clip = sound_file(_sound(label, generator), RATE)
        example = Example("", label, audio=clip, group=str(number), origin=f"synthetic {source.part} {number}")
        examples.append(spoken_or_written(source, example, label))
    return examples


def _sound(label: str, generator: np.random.Generator) -> NDArray[np.floating]:
    times = np.arange(round(generator.uniform(0.35, 0.55) * RATE)) / RATE
    pitch, course = generator.uniform(0.85, 1.15), times / times[-1]

    def tone(hertz: NDArray[np.floating] | float, overtones: int) -> NDArray[np.floating]:
        phase = 2 * np.pi * np.cumsum(hertz * pitch + 0 * times) / RATE
        return np.asarray(sum(np.sin(step * phase) / step for step in range(1, overtones + 1)))

    sounds = {
        "hum": tone(120, 8),
        "whistle": tone(2000, 1),
        "hiss": generator.normal(0, 0.5, len(times)),
        "clicks": generator.normal(0, 1, len(times)) * (times * pitch % 0.1 < 0.004),
        "up": tone(200 * 4**course, 4),
        "down": tone(800 / 4**course, 4),
        "steady": tone(500, 3),
        "pulsing": tone(500, 3) * (np.sin(2 * np.pi * 7 * times) > 0),
    }
    return np.asarray(generator.uniform(0.15, 0.35) * sounds[label] + generator.normal(0, 0.002, len(times)))
