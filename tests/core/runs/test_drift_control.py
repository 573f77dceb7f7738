import pytest

import tiny
from parsp_mm import Learner


def test_epochs_set_only_the_epochs(model_folder):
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
        assert course.drift() == pytest.approx(0, abs=1e-5)
