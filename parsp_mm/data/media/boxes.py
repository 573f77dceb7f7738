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

ACROSS = {0: "left", 1: "wide", 3: "right"}
DOWN = {0: "top", 1: "tall", 3: "bottom"}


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
    """With `<phrase>`. The picture comes first, or where an `<image>` stands."""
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


@dataclass(frozen=True, kw_only=True)
class Halves(Convention):
    """A box as the cells that cover it, from coarse to fine: `left tall 1103`.

    Two words say which halves of the image it touches. Each further pair of digits halves the cells again, across and
    down, and says for both edges in which half they lie. Greedy decoding takes the likeliest choice at each step, so an
    unsure model lands near the median box, where with plain coordinates it lands on the image's edges.
    """

    numbers: str = "####"
    levels: int = 3

    def write(self, box: Box, phrase: str, size: Size, seen: Size) -> str:
        count, box = 2**self.levels, (*centre(box), *centre(box)) if self.is_point else box
        x1, y1, x2, y2 = (value * count / size[at % 2] for at, value in enumerate(box))
        spans = [_covering_cells(x1, x2, count), _covering_cells(y1, y2, count)]
        across, down, *finer = (
            2 * (first >> shift & 1) + (last >> shift & 1)
            for shift in reversed(range(self.levels))
            for first, last in spans
        )
        return f"{ACROSS[across]} {DOWN[down]} {''.join(map(str, finer))}".strip()

    def read(self, text: str, size: Size, seen: Size) -> Box | None:
        words = (f"({'|'.join(names.values())})" for names in (ACROSS, DOWN))
        found = re.search(rf"\b{' '.join(words)} ?([0-3]{{{2 * self.levels - 2}}})(?![0-9])", text.lower())
        if found is None:
            return None
        coarse = (
            {name: code for code, name in names.items()}[word] for names, word in ((ACROSS, found[1]), (DOWN, found[2]))
        )
        codes, edges = [*coarse, *map(int, found[3])], [0, 0, 0, 0]
        for at, code in enumerate(codes):
            edges[at % 2], edges[at % 2 + 2] = 2 * edges[at % 2] + code // 2, 2 * edges[at % 2 + 2] + code % 2
        if edges[2] < edges[0] or edges[3] < edges[1]:
            return None
        x1, y1, x2, y2 = ((edge + at // 2) * size[at % 2] / 2**self.levels for at, edge in enumerate(edges))
        box = x1, y1, x2, y2
        return (*centre(box), *centre(box)) if self.is_point else box


def _covering_cells(start: float, end: float, count: int) -> tuple[int, int]:
    first = min(max(math.floor(start), 0), count - 1)
    return first, min(max(math.ceil(end) - 1, first), count - 1)


@dataclass(frozen=True, kw_only=True)
class Centred(Convention):
    """A box as four digits: the tenths in which its centre lies, across and down, and those of its width and height.

    Each digit rises steadily with one quantity, so a near miss is a near box, and an unsure model gives the usual one.
    """

    numbers: str = "####"
    answer: str = "box <numbers>"

    def write(self, box: Box, phrase: str, size: Size, seen: Size) -> str:
        values = (*centre(box), box[2] - box[0], box[3] - box[1])
        digits = (min(9, max(0, math.floor(10 * value / size[at % 2]))) for at, value in enumerate(values))
        return self.answer.replace("<numbers>", "".join(map(str, digits)))

    def read(self, text: str, size: Size, seen: Size) -> Box | None:
        if (found := re.search(r"(?<![0-9])[0-9]{4}(?![0-9])", text)) is None:
            return None
        x, y, width, height = ((int(digit) + 0.5) / 10 for digit in found[0])
        edges = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        x1, y1, x2, y2 = (min(max(edge, 0), 1) * size[at % 2] for at, edge in enumerate(edges))
        return x1, y1, x2, y2


# For models without a convention of their own.
DEFAULT_BOX = Centred(prompt="Locate: <phrase>")
# What runs in formats 1 to 3 were taught.
BOX_IN_HALVES = Halves(prompt="Locate: <phrase>")
# Not bare digits, which leak into a model's answers to counting questions.
DEFAULT_POINT = Halves(prompt="Point to the part to use: <phrase>", numbers="##")
