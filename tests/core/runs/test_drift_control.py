import pytest
import torch

import tiny
from parsp_mm import Learner


def test_a_short_schedule_is_run_again_only_while_its_rows_are_unlearned(model_folder, monkeypatch):
    def losses(*verdicts, **training):
        given = iter(verdicts)
        monkeypatch.setattr("parsp_mm.training.loop.answered", lambda *_: torch.tensor([next(given)]))
        learner = Learner.from_pretrained(model_folder, training={"batch_size": 8} | training)
        learner.learn(tiny.task("colours", 64))
        return learner._course.record.tasks[-1].losses

    once, twice, to_the_limit = losses(True), losses(False, True), losses(False, False, False)
    assert (len(twice), len(to_the_limit)) == (2 * len(once), 3 * len(once))
    assert twice[: len(once)] == once == losses(epochs=3) and twice[-1] < once[-1]


def test_epochs_set_only_the_epochs(model_folder, monkeypatch):
    # A random model is not taught in one round.
    monkeypatch.setattr("parsp_mm.training.loop.LEARNED", 0)

    def stream(training, **keys):
        learner = Learner.from_pretrained(model_folder, training={"batch_size": 8} | training)
        for name in ("colours", "animals"):
            learner.learn(tiny.task(name, 64, **keys))
        return tiny.weights(learner.model)

    usual = stream({})
    assert tiny.same_weights(usual, stream({"epochs": 3})) and tiny.same_weights(usual, stream({}, epochs=3))


def test_models_with_the_same_weights_do_not_share_their_base_answers():
    courses = [tiny.learner(family)._course for family in ("granite", "llama")]
    assert courses[0].fingerprint == courses[1].fingerprint
    for course in courses:
        course.note_base_answers()
        assert course.drift() == pytest.approx({"text": 0}, abs=1e-5)
