"""The one box that data and metrics know, and how a model's own way of writing it is declared."""

import json
import math
import re
from dataclasses import dataclass
from typing import Literal

Box = tuple[float, float, float, float]
"""x1, y1, x2, y2 in the pixels of the upright image, from its top left. A point is a box without extent."""
Size = tuple[int, int]
"""Width and height."""


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def iou(first: Box, second: Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    shared = max(0.0, width) * max(0.0, height)
    either = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (first, second)) - shared
    return shared / either if either > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class Convention:
    """How a model is asked for a place, and how it writes one."""

    prompt: str
    """With `<phrase>`."""
    numbers: str
    """With a `#` for each number: four for a box, two for a point."""
    answer: str = "<numbers>"
    """What surrounds the numbers. It may repeat the `<phrase>`, or hold it as a JSON string, `<label>`."""
    scale: int | Literal["pixels", "resized"] = 1000
    """What a side of the image measures: this many units, its own pixels, or those that the model sees."""
    cells: bool = False
    """The numbers name the first and last of `scale` cells, with a fixed number of digits, not the lines between."""

    def ask(self, phrase: str) -> str:
        return self.prompt.replace("<phrase>", phrase)

    def write(self, box: Box, phrase: str, size: Size, seen: Size) -> str:
        extent = self._extent(size, seen)
        x1, y1, x2, y2 = (value * extent[at % 2] / size[at % 2] for at, value in enumerate(box))
        if self.is_point:
            snap = math.floor if self.cells else round
            values = [snap(value) for value in centre((x1, y1, x2, y2))]
        elif self.cells:
            (left, right), (top, bottom) = _cells(x1, x2), _cells(y1, y2)
            values = [left, top, right, bottom]
        else:
            values = [round(value) for value in (x1, y1, x2, y2)]
        inside = (min(max(value, 0), extent[at % 2] - self.cells) for at, value in enumerate(values))
        numbers = re.sub("#", lambda _: str(next(inside)).zfill(self._digits), self.numbers)
        parts = {"<numbers>": numbers, "<phrase>": phrase, "<label>": json.dumps(phrase, ensure_ascii=False)}
        return re.sub("|".join(parts), lambda found: parts[found[0]], self.answer)

    def read(self, text: str, size: Size, seen: Size) -> Box | None:
        """The first place that the text names; None if it names none in this convention."""
        number = rf"([0-9]{{{self._digits}}})" if self.cells else r"(-?[0-9]{1,9}(?:\.[0-9]{1,20})?)"
        parts = (number if sign == "#" else re.escape(sign) for sign in self.numbers.replace(" ", ""))
        pattern = r"\s*".join(parts)
        found = re.search(rf"(?<![0-9]){pattern}(?![0-9])" if self.cells else pattern, text)
        if found is None:
            return None
        values = [float(value) for value in found.groups()]
        if self.is_point:
            values = [value + self.cells / 2 for value in values] * 2
        elif values[2] < values[0] or values[3] < values[1]:
            return None
        else:
            values[2:] = [value + self.cells for value in values[2:]]
        extent = self._extent(size, seen)
        x1, y1, x2, y2 = (min(max(value / extent[at % 2], 0), 1) * size[at % 2] for at, value in enumerate(values))
        return x1, y1, x2, y2

    @property
    def is_point(self) -> bool:
        return self.numbers.count("#") == 2

    @property
    def _digits(self) -> int:
        return len(str(int(self.scale) - 1)) if self.cells else 1

    def _extent(self, size: Size, seen: Size) -> Size:
        return size if self.scale == "pixels" else seen if self.scale == "resized" else (self.scale, self.scale)


def _cells(start: float, end: float) -> tuple[int, int]:
    first, last = round(start), round(end) - 1
    return (first, last) if first <= last else (math.floor((start + end) / 2),) * 2


# For models without a convention of their own. Four digits are learned from far fewer pictures than eight.
GRID_BOX = Convention(prompt="Locate: <phrase>", numbers="####", scale=10, cells=True)
GRID_POINT = Convention(prompt="Point to the part to use: <phrase>", numbers="##", scale=10, cells=True)
