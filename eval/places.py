"""Metrics for boxes and affordances. An answer that cannot be read is a miss, and is counted."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.media.boxes import Box, Size, centre, iou
from parsp_mm.data.metric import Fit
from parsp_mm.errors import require

Map = NDArray[np.floating]

MAP_SIDE = 224
MARKED_LEVEL = 0.1
EPSILON = 1e-12
# A model names a place, not a map. It becomes a Gaussian at least this wide, as a share of the picture's side.
NARROWEST_SPREAD = 0.1
CONSTANT_BOX_STEPS = 20


def _size(example: Example) -> Size:
    from parsp_mm.data.media.images import image_size

    assert example.image is not None
    return image_size(example.image)


def _place(example: Example, prediction: Prediction) -> dict[str, Any]:
    return {"box": prediction.box and [round(value, 2) for value in prediction.box], "size": list(_size(example))}


def _are_places(rows: Sequence[Example]) -> bool:
    return all(row.has_place for row in rows) and not all(row.answer for row in rows)


def _unreadable(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    return {"unreadable (%)": 100 * fmean(row["details"]["box"] is None for row in rows)}


@register_metric("grounding")
class Grounding(Metric):
    """Acc@0.5: the share of phrases whose box has an IoU above 0.5 with the true one."""

    request = "box"

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.NEEDED if _are_places(rows) and not any(row.heatmap for row in rows) else Fit.NONE

    def check(self, example: Example) -> None:
        require(bool(example.box or example.heatmap), "grounding needs a box")

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (self._iou(example, prediction) > 0.5)

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        return _place(example, prediction) | {"iou": self._iou(example, prediction)}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        relative = np.array([np.divide(row["box"], row["details"]["size"] * 2) for row in rows])
        return {
            "mean IoU (%)": 100 * fmean(row["details"]["iou"] for row in rows),
            "best constant box's (%)": 100 * best_constant_iou(relative),
            **_unreadable(rows),
        }

    @staticmethod
    def _iou(example: Example, prediction: Prediction) -> float:
        return iou(example.box, prediction.box) if example.box and prediction.box else 0.0


def best_constant_iou(boxes: Map) -> float:
    """What one box for every row can reach, chosen on these very rows: the floor for having learned anything."""
    starts, ends = (index[:, None] / CONSTANT_BOX_STEPS for index in np.triu_indices(CONSTANT_BOX_STEPS + 1, k=1))
    across, down = ((np.minimum(ends, boxes[:, at + 2]) - np.maximum(starts, boxes[:, at])).clip(0) for at in (0, 1))
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return max(
        float((overlap * down / (width * (ends - starts) + areas - overlap * down)).mean(axis=1).max())
        for overlap, width in zip(across, ends - starts, strict=True)
    )


@register_metric("affordance")
class Affordance(Metric):
    """The share of answers whose point, or whose box's centre, lies on the marked part."""

    request = "affordance"

    @classmethod
    def fit(cls, rows: Sequence[Example]) -> Fit:
        return Fit.NEEDED if _are_places(rows) and any(row.heatmap for row in rows) else Fit.NONE

    def check(self, example: Example) -> None:
        require(bool(example.box or example.heatmap), "an affordance needs a heatmap or a box")

    def score(self, example: Example, prediction: Prediction) -> float:
        if prediction.box is None:
            return 0.0
        truth, (x, y), (width, height) = true_map(example), centre(prediction.box), _size(example)
        row, column = (min(int(share * side), side - 1) for share, side in zip((y / height, x / width), truth.shape))  # noqa: B905
        return 100.0 * bool(truth[row, column] > MARKED_LEVEL)

    def details(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        from PIL import Image

        resized = Image.fromarray(true_map(example)).resize((MAP_SIDE, MAP_SIDE), Image.Resampling.BILINEAR)
        truth, predicted = np.asarray(resized, dtype=float), predicted_map(prediction.box, _size(example))
        return _place(example, prediction) | {name: measure(predicted, truth) for name, measure in MEASURES.items()}

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
        return {name: fmean(row["details"][name] for row in rows) for name in MEASURES} | _unreadable(rows)


def true_map(example: Example) -> NDArray[np.float32]:
    from parsp_mm.data.media.heatmaps import load_heatmap

    if example.heatmap:
        return load_heatmap(example.heatmap)
    assert example.box is not None
    x1, y1, x2, y2 = np.maximum(example.box, 0)
    filled = np.zeros(_size(example)[::-1], dtype=np.float32)
    filled[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))] = 1
    return filled


def predicted_map(box: Box | None, size: Size) -> Map:
    """No answer says nothing about where: a flat map."""
    if box is None:
        return np.ones((MAP_SIDE, MAP_SIDE))
    steps = (np.arange(MAP_SIDE) + 0.5) / MAP_SIDE
    across, down = (
        np.exp(-0.5 * ((steps - middle / side) / max((box[at + 2] - box[at]) / side / 4, NARROWEST_SPREAD)) ** 2)
        for at, (middle, side) in enumerate(zip(centre(box), size, strict=True))
    )
    bump = np.outer(down, across)
    scaled: Map = (bump - bump.min()) / np.ptp(bump)
    return scaled


def kld(predicted: Map, truth: Map) -> float:
    p, g = predicted / (predicted.sum() + EPSILON), truth / (truth.sum() + EPSILON)
    return float((g * np.log(g / (p + EPSILON) + EPSILON)).sum())


def sim(predicted: Map, truth: Map) -> float:
    return float(np.minimum(predicted / (predicted.sum() + EPSILON), truth / (truth.sum() + EPSILON)).sum())


def nss(predicted: Map, truth: Map) -> float:
    """Undefined for a flat map on either side, which gets the value of chance, 0."""
    if not predicted.std() or not np.ptp(truth):
        return 0.0
    marked = (truth - truth.min()) / np.ptp(truth) > MARKED_LEVEL
    return float(((predicted - predicted.mean()) / predicted.std())[marked].mean())


MEASURES = {"KLD": kld, "SIM": sim, "NSS": nss}
