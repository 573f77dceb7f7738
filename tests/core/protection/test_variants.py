import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import tiny
import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.model.media_adapter import MediaAdapter
from parsp_mm.protection.prototypes import prototype_of
from parsp_mm.protection.variants import Variants
from parsp_mm.training.session import Session


def examples(folder, answer="red", kind="image"):
    files = (tiny_media.pictures if kind == "image" else tiny_media.clips)(folder).values()
    return [Example("what", answer, **{kind: path}) for path in files]


def embeddings(backbone, row):
    return backbone.features(row.media[0].medium)["embeddings"]


def test_a_variant_is_its_labels_mean_plus_or_minus_some_rows_difference_from_it(tmp_path):
    backbone = tiny_media.adapter("idefics3")
    rows = [backbone.encode(one) for one in examples(tmp_path)]
    real = torch.stack([embeddings(backbone, row) for row in rows])
    possible = torch.cat([real, 2 * real.mean(dim=0) - real])
    drawn = Variants.find(backbone, rows, []).among(backbone, rows * 30, 1, 0)
    distances = torch.stack([(embeddings(backbone, row) - possible).flatten(1).norm(dim=1) for row in drawn])
    assert distances.amin(dim=1).max() < 1e-4 * real.norm()
    assert len(distances.argmin(dim=1).unique()) == len(possible)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_vl", "image"), ("qwen2_audio", "audio")])
def test_a_variant_has_the_length_and_weights_of_its_row_and_can_be_run(family, kind, tmp_path):
    backbone = tiny_media.adapter(family)
    rows = [backbone.encode(one) for one in examples(tmp_path, kind=kind)]
    assert kind == "image" or len({row.length for row in rows}) > 1
    drawn = Variants.find(backbone, rows, []).among(backbone, rows, 1, 0)
    assert not set(drawn) & set(rows)
    assert [(one.trained, one.targets) for one in drawn] == [(row.trained, row.targets) for row in rows]
    with backbone.batch(drawn + rows) as batch:
        assert backbone.logits(batch.inputs, batch.answer_positions).isfinite().all()


def test_an_answer_to_several_questions_has_no_variants(tmp_path):
    backbone, some = tiny_media.adapter("idefics3"), examples(tmp_path)
    rows = [backbone.encode(replace(one, prompt=prompt)) for one in some for prompt in ("what", "which one")]
    assert Variants.find(backbone, rows, []).among(backbone, rows, 1, 0) == rows


def test_a_rehearsed_row_is_always_drawn_anew_from_the_old_label_though_the_task_has_it_too(tmp_path):
    backbone = tiny_media.adapter("idefics3")
    rows = [backbone.encode(one) for one in examples(tmp_path)]
    own = prototype_of(backbone, rows)
    old = replace(own, features={"embeddings": own.features["embeddings"] + 100})
    rehearsed = old.made_up(random.Random(0))
    *real, again = Variants.find(backbone, rows, [old]).among(backbone, [*rows, rehearsed], 0, 1)
    assert real == rows and again != rehearsed
    assert float(embeddings(backbone, again).mean()) == pytest.approx(100, abs=1)


@pytest.mark.parametrize(("settings", "each"), [({}, 1), ({"rehearsed_rows": 0}, 0)])
def test_a_damped_task_rehearses_a_variant_of_each_row(settings, each, tmp_path):
    parts = tiny_media.model("idefics3"), tiny_media.processor("idefics3")
    learner, rows = Learner(*parts, method=settings), examples(tmp_path) + examples(tmp_path, "blue")
    with Session(learner._course, Task("colours", rows)) as session:
        assert len(session.update.made_up) == each * len(rows)


@pytest.mark.parametrize(("epochs", "real_share"), [(7, 1), (28, 0.25)])
def test_variants_replace_unread_clips_in_the_epochs_beyond_seven(epochs, real_share, tmp_path, monkeypatch):
    parts = tiny_media.model("qwen2_audio"), tiny_media.processor("qwen2_audio")
    monkeypatch.setattr(MediaAdapter, "decoder_knows_media", False)
    learner, seen = Learner(*parts, method=tiny.METHOD), Counter()
    with Session(learner._course, Task("tones", examples(tmp_path, kind="audio"), epochs=epochs)) as session:
        loss = session._objective.loss

        def counting(batch, handicaps):
            seen.update(bool(row.media[0].medium.path) for row in batch.rows)
            return loss(batch, handicaps)

        monkeypatch.setattr(session._objective, "loss", counting)
        session.train()
    assert seen[True] / seen.total() == pytest.approx(real_share, abs=0.1)
