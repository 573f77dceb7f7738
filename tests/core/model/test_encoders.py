"""Towers and projectors that learn."""

import pytest
import torch

import tiny
import tiny_media
from parsp_mm import Learner, ParspError
from parsp_mm.model.losses import target_losses
from parsp_mm.protection.deltas import Delta, merged
from parsp_mm.protection.encoders import encoder_scores
from parsp_mm.store.audit import audit_run
from parsp_mm.training.checks.layout import answer_logits

PARSP = {"sparsity": 0.2, "rank": 4, "lr": 1e-2}


@pytest.mark.parametrize(
    ("family", "kind", "method", "place"),
    [
        ("idefics3", "image", PARSP, "all"),
        ("qwen3_vl", "image", PARSP, "model.visual.merger"),
        ("qwen2_audio", "audio", PARSP, "model.multi_modal_projector"),
        ("idefics3", "image", {"name": "lora", "lr": 1e-2}, "model.vision_model"),
        ("idefics3", "image", {"name": "full", "lr": 3e-3}, "model.connector"),
    ],
)
def test_only_the_named_encoders_learn_and_no_stale_feature_is_used(family, kind, method, place, tmp_path, no_figures):
    folder, tasks = tiny_media.save(tmp_path / "model", family), tiny_media.media_tasks(kind, tmp_path)
    frozen = Learner.from_pretrained(folder)
    before, score = tiny.weights(frozen.model), frozen.evaluate(tasks[0])
    learner = Learner.from_pretrained(folder, method=method, training={"encoders": [place]})
    learner.protect(tiny.task("sizes", 4, metric="nll"))
    assert learner.learn(tasks[0])["naming"] < score - 0.2
    learner.learn(tasks[1])
    learner.save(tmp_path / "run")
    assert audit_run(tmp_path / "run").failures == []

    towers, after = frozen._course.backbone.frozen_encoders, tiny.weights(learner.model)
    changed = [name for name in before if name.startswith(towers) and not torch.equal(before[name], after[name])]
    assert changed and all(name.startswith(place) or place == "all" for name in changed)
    backbone, example = Learner.load(tmp_path / "run")._course.backbone, tasks[0].rows("train")[0]
    own = backbone.model(**backbone.own_inputs(example)).logits[0, -1]
    torch.testing.assert_close(answer_logits(backbone, [backbone.encode(example)])[0], own, atol=2e-4, rtol=1e-4)
    assert learner.ask(example, max_new_tokens=4).startswith(backbone.prompter.decode([int(own.argmax())]).strip())
    assert Learner.from_pretrained(folder).evaluate(tasks[0]) == score


def test_a_units_score_is_the_slope_of_the_loss(tmp_path):
    backbone = tiny_media.adapter("idefics3")
    backbone.open_encoders(["model.connector"])
    row, (block,) = (
        backbone.encode(tiny_media.media_tasks("image", tmp_path)[0].rows("train")[0]),
        backbone.encoder_blocks,
    )
    score, unit = encoder_scores(backbone, [row])[block].max(dim=0)

    def loss(step):
        change = Delta(values=step * block.output.weight.values[:, unit[None]], columns=unit[None])
        with merged(backbone.weights, {block.output.key: change}, keep=False), backbone.batch([row]) as batch:
            return float(target_losses(backbone, batch).detach().sum())

    assert abs(loss(0.01) - loss(-0.01)) / 0.02 == pytest.approx(float(score), rel=0.02)


@pytest.mark.parametrize(
    ("method", "place", "message"),
    [("parsp", "model.text_model", "There are: model.vision_model"), ("gpm", "all", "takes no training.encoders")],
)
def test_what_cannot_learn_is_refused(method, place, message):
    with pytest.raises(ParspError, match=message):
        Learner(
            tiny_media.model("idefics3"),
            tiny_media.processor("idefics3"),
            method=method,
            training={"encoders": [place]},
        )
