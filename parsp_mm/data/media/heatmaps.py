"""Maps of where an action applies, and the box and the point that a model is taught in their place."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from parsp_mm.data.media.boxes import Box, Size
from parsp_mm.data.media.images import open_image
from parsp_mm.errors import require

PEAK_LEVEL = 0.5


def load_heatmap(path: str | Path) -> NDArray[np.float32]:
    """[height, width], scaled to run from 0 to 1."""
    image = open_image(path)
    values = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("L"), dtype=np.float32)
    require(bool(values.max() > values.min()), f"{path} marks nothing: all its pixels are alike")
    scaled: NDArray[np.float32] = (values - values.min()) / (values.max() - values.min())
    return scaled


def strongest_part(path: str | Path, size: Size) -> tuple[Box, tuple[float, float]]:
    """The box around the heaviest blob, and its innermost point: the centre of a ring's box is not on the ring."""
    values = load_heatmap(path)
    blobs, count = ndimage.label(values >= PEAK_LEVEL)
    heaviest = int(np.argmax(ndimage.sum_labels(values, blobs, range(1, count + 1))))
    rows, columns = ndimage.find_objects(blobs)[heaviest]
    depth = ndimage.distance_transform_edt(np.pad(blobs == heaviest + 1, 1))[1:-1, 1:-1]
    ridge = np.argwhere(depth >= 0.9 * depth.max())
    y, x = ridge[np.argmin(np.square(ridge - ridge.mean(axis=0)).sum(axis=1))]
    across, down = size[0] / values.shape[1], size[1] / values.shape[0]
    box = columns.start * across, rows.start * down, columns.stop * across, rows.stop * down
    return box, (float(x + 0.5) * across, float(y + 0.5) * down)
