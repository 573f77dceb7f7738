import math
from itertools import combinations, product

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from parsp_mm import Example, Prediction
from parsp_mm.data.media.boxes import iou
from parsp_mm.data.media.images import image_file
from parsp_mm.eval.places import Affordance, Grounding, best_constant_iou, kld, nss, sim


def random_boxes(count):
    return np.sort(np.random.default_rng(0).random((count, 2, 2)), axis=1).reshape(count, 4)


def scored(metric, example, boxes):
    predictions = [Prediction(box=box) for box in boxes]
    return [
        example.to_dict() | {"score": metric.score(example, one), "details": metric.details(example, one)}
        for one in predictions
    ]


def test_iou_matches_torchvision():
    boxes = random_boxes(12)
    np.testing.assert_allclose(
        [[iou(a, b) for b in boxes] for a in boxes], box_iou(*[torch.tensor(boxes)] * 2), atol=1e-9
    )


def test_the_best_constant_box_matches_trying_them_all():
    boxes, spans = random_boxes(9), list(combinations(np.arange(21) / 20, 2))
    candidates = torch.tensor([(x1, y1, x2, y2) for (x1, x2), (y1, y2) in product(spans, spans)])
    assert best_constant_iou(boxes) == pytest.approx(float(box_iou(candidates, torch.tensor(boxes)).mean(dim=1).max()))


def test_grounding_needs_more_than_half_and_counts_what_it_cannot_read():
    example = Example("it", image=image_file(Image.new("RGB", (200, 100))), box=(0, 0, 100, 100))
    rows = scored(Grounding(), example, [(0, 0, 100, 80), (0, 0, 100, 50), (150, 0, 200, 50), None])
    assert [row["score"] for row in rows] == [100, 0, 0, 0]
    expected = {"mean IoU (%)": 32.5, "best constant box's (%)": 100, "unreadable (%)": 25}
    assert Grounding().summary(rows) == pytest.approx(expected)


def test_the_map_measures_on_a_worked_case():
    predicted, truth = np.array([[1.0, 0.5], [0.5, 0.0]]), np.array([[3.0, 1.0], [0.0, 0.0]])
    assert kld(predicted, truth) == pytest.approx(0.75 * math.log(0.75 / 0.5))
    assert sim(predicted, truth) == pytest.approx(0.5 + 0.25)
    assert nss(predicted, truth) == pytest.approx((0.5 + 0) / 2 / math.sqrt(0.125))


def test_an_affordance_is_hit_on_its_map_whatever_size_that_has():
    truth = Image.new("L", (50, 50))
    truth.paste(255, (30, 5, 45, 15))
    example = Example("cut", image=image_file(Image.new("RGB", (200, 100))), heatmap=image_file(truth))
    rows = scored(
        Affordance(), example, [(150, 20, 150, 20), (130, 10, 170, 30), (20, 75, 20, 75), (200, 100, 200, 100), None]
    )
    assert [row["score"] for row in rows] == [100, 100, 0, 0, 0]
    hit, _, miss, _, unreadable = (row["details"] for row in rows)
    assert hit["KLD"] < unreadable["KLD"] < miss["KLD"]
    assert hit["SIM"] > unreadable["SIM"] > miss["SIM"]
    assert hit["NSS"] > unreadable["NSS"] == 0 > miss["NSS"]
    assert Affordance().summary(rows)["unreadable (%)"] == 20
