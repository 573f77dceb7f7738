import pytest
import torch

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.protection import moments
from parsp_mm.protection.moments import Moments
from parsp_mm.store.audit import audit_run
from parsp_mm.training.session import Session


def test_what_is_taken_back_is_the_least_squares_answer():
    generator = torch.Generator().manual_seed(0)
    general, tasks, change = (torch.randn(rows, 12, generator=generator) for rows in (30, 5, 6))

    def memory(inputs):
        return Moments(rows=1, positions=None, layer_share=1, tensors={"0.out.moment": inputs.T @ inputs})

    found = memory(torch.cat([general, tasks])).undoing("0.out.0", change, memory(general)).dense()
    weighted, ridge = moments.UNDOING_WEIGHT**0.5 * general, (moments.RIDGE / 12) ** 0.5 * torch.eye(12)
    inputs = torch.cat([weighted, general, tasks, ridge])
    wanted = torch.cat([-weighted @ change.T, torch.zeros(len(inputs) - len(general), 6)])
    torch.testing.assert_close(found, torch.linalg.lstsq(inputs, wanted).solution.T, atol=1e-4, rtol=1e-3)


def taught(model_folder, target):
    training = {"drift_target": target, "undo_depth": 0}
    learner = Learner.from_pretrained(model_folder, method={"allowance": 0.2, "max_disturbance": 1}, training=training)
    learner.learn(tiny.task("colours"))
    return learner


def test_past_the_target_the_next_task_takes_drift_back_and_the_run_still_audits(model_folder, tmp_path, no_figures):
    drifts = {}
    for target in (None, 1e-6):
        taught(model_folder, target).save(tmp_path / str(target))
        learner = Learner.load(tmp_path / str(target))
        with Session(learner._course, tiny.task("animals", lr=1e-7)) as session:
            session.train()
            while_attached = learner._course.drift()
        drifts[target] = learner.results["drift"]
        assert drifts[target][1] == pytest.approx(while_attached, rel=1e-3)
        learner.save(tmp_path / str(target))
        assert audit_run(tmp_path / str(target)).failures == []
    assert drifts[None][1] == pytest.approx(drifts[None][0], rel=0.02)
    assert drifts[1e-6][1] < 0.7 * drifts[1e-6][0]


def test_epochs_set_only_the_epochs(model_folder):
    def stream(training, **keys):
        learner = Learner.from_pretrained(model_folder, training={"drift_target": 1e-6} | training)
        for name in ("colours", "animals"):
            learner.learn(tiny.task(name, 64, **keys))
        return tiny.weights(learner.model)

    usual = stream({})
    assert tiny.same_weights(usual, stream({"epochs": 3})) and tiny.same_weights(usual, stream({}, epochs=3))


def test_long_answers_are_not_restrained():
    learner = tiny.learner(method={"allowance": 1e-4}, training={"batch_size": 8})
    learner.learn(Task("long", [Example(word, " ".join([word, "q"] * 40)) for word in "xyz"]))
    (task,) = learner._course.record.tasks
    assert max(task.disturbance.values()) > 1e-2 and not task.drift_is_incidental


def test_models_with_the_same_weights_do_not_share_their_base_answers():
    courses = [tiny.learner(family)._course for family in ("granite", "llama")]
    assert courses[0].fingerprint == courses[1].fingerprint
    for course in courses:
        course.note_base_answers()
        assert course.drift() == pytest.approx(0, abs=1e-5)
