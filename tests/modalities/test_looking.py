"""The loss that teaches heads where to look."""

import math

import pytest
import torch
from PIL import Image

import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.modalities.boxes import Boxes
from parsp_mm.modalities.boxes.looking import graded_losses
from parsp_mm.modalities.boxes.taught_heads import looking_heads
from parsp_mm.protection.region import region_size

GRIDS_BY_SIZE = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def boxed(folder):
    pictures = tiny_media.pictures(folder)
    boxes = {"red": (30, 0, 90, 30), "blue": (0, 60, 20, 100)}
    return [Example(name, image=pictures[name], box=box, request="box") for name, box in boxes.items()]


def test_the_focus_is_the_share_of_each_tokens_cell_that_the_box_covers(tmp_path):
    rows = map(tiny_media.adapter("idefics3").encode, boxed(tmp_path))
    assert [row.focus for row in rows] == [pytest.approx((1 / 3, 1, 0, 0)), pytest.approx((0, 0, 0.64, 0))]


@pytest.mark.parametrize("family", GRIDS_BY_SIZE)
@pytest.mark.parametrize("size", [(200, 60), (60, 200)])
def test_a_grid_that_follows_the_size_is_the_one_of_the_models_own_positions(tmp_path, family, size):
    backbone = tiny_media.adapter(family)
    Image.new("RGB", size).save(tmp_path / "picture.png")
    example = Example("it", image=tmp_path / "picture.png", box=(size[0] - 2, 0, size[0], 2), request="box")
    row = backbone.encode(example)
    _, down, across = backbone.features(row.media[0].medium)["positions"][:, :-1] + torch.tensor(row.media[0].places)
    assert len(row.focus) == len(row.media[0].places) and down.max() != across.max()
    assert [share > 0 for share in row.focus] == ((down == down.min()) & (across == across.max())).tolist()


def test_boxes_are_plain_answers_where_no_pass_shows_attention(tmp_path, monkeypatch):
    backbone = tiny_media.adapter("idefics3")
    rows = list(map(backbone.encode, boxed(tmp_path)))
    assert Boxes(backbone).suits(rows)
    monkeypatch.setattr(type(backbone), "can_share", lambda *_: False)
    assert not Boxes(backbone).suits(rows)


@pytest.mark.parametrize("family", ["idefics3", *GRIDS_BY_SIZE])
def test_it_is_the_cross_entropy_of_the_models_own_attention(tmp_path, family):
    backbone = tiny_media.adapter(family)
    rows = list(map(backbone.encode, boxed(tmp_path)))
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


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_by_default_boxes_teach_the_heads_to_look_inside_them(tmp_path, family):
    learner = Learner(tiny_media.model(family), tiny_media.processor(family))
    backbone = learner._course.backbone
    rows = list(map(backbone.encode, boxed(tmp_path)))

    def looking():
        with torch.no_grad(), backbone.batch(rows) as batch:
            with_it, plain = (Boxes(backbone, weight).loss(batch, 0 * batch.weights) for weight in (1.0, 0.0))
        return float(with_it - plain)

    before = looking()
    learner.learn(Task("boxes", boxed(tmp_path), epochs=8))
    assert looking() < before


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
