"""A box as a map: for each cell of a grid over the picture, how much of it the box covers."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from parsp_mm.data.media.boxes import Box, Convention, Size

FULL = 9
EDGES_PER_CELL = 4


def covered(box: Box, size: Size, grid: Size) -> NDArray[np.floating]:
    """[rows, columns], from 0 to 1."""
    across, down = (_overlaps(np.divide(box[axis::2], size[axis]), grid[axis]) for axis in (0, 1))
    return np.outer(down, across)


def _overlaps(spans: NDArray[np.floating], cells: int) -> NDArray[np.floating]:
    """For each start and end, in shares of a side, its part of each cell along that side."""
    return np.diff(np.arange(cells + 1).clip(cells * spans[..., :1], cells * spans[..., 1:]))


@dataclass(frozen=True, kw_only=True)
class CoverageMap(Convention):
    """A digit for each of the picture's tokens, in their order: the ninths of its cell that the box covers.

    A picture's token says well whether it shows the object, and badly where it lies. Here nothing has to say where.
    The picture ends the prompt, so every digit is equally far from its token, and a head finds it by that distance.
    """

    prompt: str = "Locate: <phrase><image>"
    numbers: str = "####"
    answer: str = "map <numbers>"
    side: int
    """Of the grid."""

    def write(self, box: Box, phrase: str, size: Size, seen: Size) -> str:
        # The fullest cell of even the smallest box is marked.
        cells = covered(box, size, (self.side, self.side)).flatten()
        digits = np.maximum((FULL * cells).round(), np.arange(len(cells)) == cells.argmax())
        return self.answer.replace("<numbers>", "".join(str(int(digit)) for digit in digits))

    def read(self, text: str, size: Size, seen: Size) -> Box | None:
        """The box whose own map is most like this one, by Dice's coefficient. The last row may be cut short."""
        count = self.side**2
        found = re.search(rf"[0-9]{{{count - self.side},{count}}}", text)
        if found is None or not found[0].strip("0"):
            return None
        cells = np.array(list(found[0].ljust(count, "0")), dtype=float).reshape(self.side, self.side)
        # An unsure model writes middling digits, so only their differences count.
        cells = (cells - cells.min()) / np.ptp(cells) if np.ptp(cells) else np.ones_like(cells)
        steps = EDGES_PER_CELL * self.side
        spans = np.transpose(np.triu_indices(steps + 1, k=1)) / steps
        overlaps = _overlaps(spans, self.side)
        squares = np.square(overlaps).sum(axis=1)
        likeness = overlaps @ cells @ overlaps.T / (np.square(cells).sum() + np.outer(squares, squares))
        (top, bottom), (left, right) = spans[list(divmod(int(likeness.argmax()), len(spans)))].tolist()
        return left * size[0], top * size[1], right * size[0], bottom * size[1]
