"""Pictures and sounds that are made from a seed, for a model to answer about when no real ones are at hand.

A run's drift is measured on them, so a seed must give the same one in every release.
"""

import math
import random
from pathlib import Path

import numpy as np

from parsp_mm.data.media.images import image_file
from parsp_mm.data.media.sounds import sound_file

SIDE, SHAPES = 224, 48
RATE, NOTES, NOTE_SECONDS, OVERTONES = 16_000, 4, 0.4, 24


def collage(seed: int) -> Path:
    """Shapes of all sizes that hide one another, which have the statistics of photographs (Lee et al. 2001)."""
    from PIL import Image

    draw = random.Random(seed).random
    down, across = np.mgrid[:SIDE, :SIDE] / SIDE
    palette = [np.array([draw(), draw(), draw()]) for _ in range(4)]
    pixels = palette[0] * (1 - down[..., None] / 2)
    for number in range(1, 2 + int(SHAPES * draw() ** 2)):
        width, height = ((0.15 + 0.3 * draw()) / math.sqrt(number) for _ in range(2))
        x, y, power = (across - draw()) / width, (down - draw()) / height, 2 ** int(4 * draw())
        shaded = palette[1 + int(3 * draw())] * (1 - draw() * (x + y)[..., None] / 4)
        pixels = np.where((abs(x) ** power + abs(y) ** power < 1)[..., None], shaded, pixels)
    return image_file(Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)))


def babble(seed: int) -> Path:
    """Gliding tones at the pitch of a voice, each with two resonances as a vowel has."""
    draw, notes = random.Random(seed).random, []
    times = np.arange(round(RATE * NOTE_SECONDS)) / RATE
    for _ in range(NOTES):
        pitch = (90 + 160 * draw()) * (1 + (draw() - 0.5) * times)
        overtones = np.arange(1, 1 + OVERTONES)[:, None] * pitch
        gains = sum(1 / (1 + ((overtones - peak) / 100) ** 2) for peak in (300 + 500 * draw(), 900 + 1500 * draw()))
        tone = (gains * np.sin(2 * np.pi * overtones.cumsum(axis=1) / RATE)).sum(axis=0)
        notes.append(tone * np.sin(np.pi * times / NOTE_SECONDS) * (0.1 + 0.4 * draw()) / abs(tone).max())
    return sound_file(np.concatenate(notes), RATE)
