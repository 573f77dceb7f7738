"""The default anchor and the drift of a model that sees or hears."""

import numpy as np
import pytest
import torch

import tiny_media
from parsp_mm import Learner
from parsp_mm.data.media.images import load_image
from parsp_mm.data.media.made_up import RATE, babble, collage
from parsp_mm.data.media.sounds import load_sound
from parsp_mm.model.own_media import MEASURED, PROTECTED, media_requests
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.protection import drift

FAMILIES = [("image", "llava"), ("audio", "qwen2_audio")]


def test_a_seed_gives_the_media_that_stored_runs_were_measured_on():
    assert [np.asarray(load_image(collage(seed))).mean() for seed in MEASURED] == pytest.approx(
        [146.35, 108.78, 127.18, 104.97], abs=0.01
    )
    assert [load_sound(babble(seed), RATE).std() for seed in MEASURED] == pytest.approx(
        [0.09492, 0.05529, 0.1071, 0.07983], abs=1e-4
    )


@pytest.mark.parametrize(("kind", "family"), FAMILIES)
def test_drift_is_measured_on_wordings_that_are_not_protected(kind, family):
    asked = tiny_media.adapter(family).made_up_requests
    measured, protected = ({row.prompt for row in asked(seeds)[kind]} for seeds in (MEASURED, PROTECTED))
    assert measured and not measured & protected


@pytest.mark.parametrize(("kind", "family"), FAMILIES)
def test_drift_on_media_is_the_divergence_of_the_models_own_forward_pass(kind, family):
    base, other = tiny_media.adapter(family), tiny_media.adapter(family)
    other.blocks[-1].output.weight.values.mul_(1.5)
    stored = drift.base_answers(base, packaged_prompts("drift")[:1]) | drift.base_answers_about(
        base, media_requests(base, MEASURED)
    )
    terms = []
    for request, row in zip(base.made_up_requests(MEASURED)[kind], drift.base_rows(base, stored)[kind], strict=True):
        inputs = base.own_inputs(request)
        start = inputs["input_ids"].shape[1]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([row.targets[:-1]]).long()], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        before, after = (one.model(**inputs).logits[0, start - 1 :].log_softmax(1) for one in (base, other))
        terms += (before.exp() * (before - after)).sum(dim=1).tolist()
    exact = sum(terms) / len(terms)
    assert drift.drift(base, stored) == pytest.approx({"text": 0, kind: 0}, abs=1e-5)
    assert 0.9 * exact < drift.drift(other, stored)[kind] <= exact + 1e-5


@pytest.mark.parametrize(("kind", "family"), FAMILIES)
def test_the_default_anchor_lowers_the_drift_on_media(kind, family, tmp_path, monkeypatch):
    folder = tiny_media.save(tmp_path / "model", family)

    def drifted():
        learner = Learner.from_pretrained(folder)
        learner.learn(tiny_media.media_tasks(kind, tmp_path / "media")[0])
        return learner.results["media_drift"][-1][kind]

    protected = drifted()
    monkeypatch.setattr("parsp_mm.training.general.PROTECTED", range(0))
    assert 0 < protected < 0.8 * drifted()


def test_a_budget_holds_the_drift_on_media_too_and_a_warning_names_the_kind(tmp_path, monkeypatch, capsys):
    folder, task = tiny_media.save(tmp_path / "model", "llava"), tiny_media.media_tasks("image", tmp_path / "media")[0]
    monkeypatch.setattr("parsp_mm.training.drift_control.NOTABLE_DRIFT", 1e-6)
    monkeypatch.setattr("parsp_mm.training.course.drift", lambda *given: drift.drift(*given) | {"text": 0.0})

    def drifted(budget):
        learner = Learner.from_pretrained(folder, training={"drift_budget": budget})
        learner.learn(task)
        return learner.results["media_drift"][-1]["image"]

    budget = drifted(None) / 2
    assert "general answers to image requests have drifted" in capsys.readouterr().err
    assert drifted(budget) <= budget
