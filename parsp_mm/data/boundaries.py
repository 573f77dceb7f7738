"""Find where one task ends and the next begins in a long run of rows, from their words alone."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from parsp_mm.console import notice
from parsp_mm.data.conversations import answer_of, is_trained, text_of
from parsp_mm.data.examples import Example
from parsp_mm.data.task import Task
from parsp_mm.errors import require

WIDTH = 256
FEWEST_ROWS = 32
# Times the logarithm of the number of rows: what a boundary must save in squared distance.
PRICE = 0.6


def divided(task: Task) -> list[Task]:
    """The last part has the test rows, so that they are scored once all is learned."""
    if not task.find_boundaries:
        return [task]
    require(
        not (task.validation or task.stretch), f"task '{task.name}': find_boundaries takes no validation or stretch"
    )
    ends = boundaries(replace(task, mirror=False, max_seconds=None).rows("train"))
    notice(f"{task.name}: {len(ends)} tasks found in {ends[-1]} rows")
    parts = [
        replace(task, name=f"{task.name} ({number})", find_boundaries=False, stretch=(start + 1, end), test=None)
        for number, (start, end) in enumerate(pairwise([0, *ends]), start=1)
    ]
    return [*parts[:-1], replace(parts[-1], name=task.name, test=task.test)]


def boundaries(rows: Sequence[Example]) -> list[int]:
    """Where each task ends: the cuts that leave the rows nearest to their own stretch's mean."""
    from ruptures import KernelCPD

    if len(rows) < 2 * FEWEST_ROWS:
        return [len(rows)]
    points = np.hstack([_points(texts) for texts in zip(*map(_sides, rows), strict=True)]) / math.sqrt(2)
    found = KernelCPD("linear", min_size=FEWEST_ROWS).fit_predict(points, pen=PRICE * math.log(len(rows)))
    return [int(end) for end in found]


def _sides(row: Example) -> tuple[str, str]:
    """What is asked, and what is answered."""
    asked = [row.instruction, row.prompt, *(text_of(turn) for turn in row.messages if not is_trained(turn))]
    answered = [row.answer, row.text, *(answer_of(turn) for turn in row.messages if is_trained(turn))]
    return " ".join([*asked, *(kind for kind, _ in row.files)]), " ".join(answered)


def _points(texts: Sequence[str]) -> np.ndarray:
    """Hashed words, weighed by their rarity, at length 1."""
    words = [set(re.findall(r"\w+", text.lower())) for text in texts]
    counts, points = Counter(word for own in words for word in own), np.zeros((len(texts), WIDTH))
    for point, own in zip(points, words, strict=True):
        for word in sorted(own):
            code = zlib.crc32(word.encode(errors="replace"))
            point[code % WIDTH] += math.log(len(texts) / counts[word]) * (1 if code >> 31 else -1)
    scaled: np.ndarray = points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)
    return scaled
