"""The loss that teaches heads where to look."""

import math

import pytest
import torch

import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.modalities.boxes import Boxes
from parsp_mm.modalities.boxes.looking import graded_losses
from parsp_mm.modalities.boxes.taught_heads import looking_heads
from parsp_mm.protection.region import region_size


def boxed(folder):
    pictures = tiny_media.pictures(folder)
    boxes = {"red": (30, 0, 90, 30), "blue": (0, 60, 20, 100)}
    return [Example(name, image=pictures[name], box=box, request="box") for name, box in boxes.items()]


def test_it_is_the_cross_entropy_of_the_models_own_attention(tmp_path):
    backbone = tiny_media.adapter("idefics3")
    rows = list(map(backbone.encode, boxed(tmp_path)))
    assert [row.focus for row in rows] == [pytest.approx((1 / 3, 1, 0, 0)), pytest.approx((0, 0, 0.64, 0))]
    with torch.no_grad(), backbone.batch(rows) as batch:
        found = Boxes(backbone, 3.0).loss(batch, 0 * batch.weights) - Boxes(backbone, 1.0).loss(
            batch, 0 * batch.weights
        )

    expected, chosen = 0.0, looking_heads(backbone)
    for row in rows:
        attentions = tiny_media.eager_attentions(backbone, row)
        for block, heads in chosen.items():
            for head in heads:
                for at in row.predicting:
                    shares = attentions[block.layer][0, head, at, : len(row.prompt)]
                    pairs = zip([own / sum(row.focus) for own in row.focus], row.media[0].places, strict=True)
                    expected -= sum(own * (shares[place] / shares.sum()).log() for own, place in pairs) / len(heads)
    assert float(found) == pytest.approx(2 * float(expected) / len(chosen), rel=1e-4)


def test_those_heads_join_the_region_within_its_size(tmp_path):
    learner = Learner(
        tiny_media.model("idefics3"),
        tiny_media.processor("idefics3"),
        method={"projection": "hard", "sparsity": 0.4, "rank": 8},
    )
    learner.learn(Task("boxes", boxed(tmp_path)))
    backbone, region = learner._course.backbone, learner._course.record.tasks[0].region
    assert all(set(heads) <= set(region[block.key]) for block, heads in looking_heads(backbone).items())
    assert region_size(backbone, region) <= 0.4 * backbone.size


@pytest.mark.parametrize("logits_at_once", [1, 2**25])
def test_a_digit_of_a_box_is_trained_towards_a_bell_curve(tmp_path, monkeypatch, logits_at_once):
    monkeypatch.setattr("parsp_mm.model.losses.LOGITS_AT_ONCE", logits_at_once)
    backbone = tiny_media.adapter("idefics3")
    rows = [backbone.encode(boxed(tmp_path)[0]), backbone.encode(Example("how many", "7"))]
    with torch.no_grad(), backbone.batch(rows) as batch:
        found, chances = (
            graded_losses(backbone, batch, torch.zeros(len(batch.targets))),
            backbone.logits(batch.inputs, batch.answer_positions).log_softmax(1),
        )
    digits, expected = [backbone.prompter.tokens(str(digit))[0] for digit in range(10)], []
    for at, target in enumerate(rows[0].targets + rows[1].targets):
        shares = {target: 1}
        if target in digits and at < len(rows[0].targets):
            shares = {one: math.exp(-((digits.index(target) - value) ** 2) / 0.98) for value, one in enumerate(digits)}
        expected.append(-sum(share * float(chances[at, one]) for one, share in shares.items()) / sum(shares.values()))
    assert found.tolist() == pytest.approx(expected, rel=1e-4)
