"""A long run opens from the weights that it stored, with the bits that its updates give."""

import pytest
import torch

import tiny
from parsp_mm import Learner
from parsp_mm.store import restoring
from parsp_mm.store.audit import audit_run

pytestmark = pytest.mark.usefixtures("no_figures")
TASKS = 8


def exact(learner):
    return {key: weight.exact() for key, weight in learner._course.backbone.weights.items()}


def assert_same(first, second):
    assert all(torch.equal(one, second[key]) for key, one in first.items())


def summed(folder):
    return sorted(file.name for file in folder.glob("summed-*"))


@pytest.fixture(params=["float32", "bfloat16"])
def history(request, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("parsp_mm.store.summed.FEWEST_ENTRIES", 0)
    learner = Learner.from_pretrained(model_folder, dtype=request.param, training={"epochs": 1, "undo_depth": TASKS})
    weights = []
    for number in range(TASKS):
        learner.learn(tiny.Task(f"t{number}", tiny.examples("colours", 2, number)))
        learner.save(tmp_path)
        weights.append(exact(learner))
    return weights


def test_only_the_later_updates_are_added(history, tmp_path, monkeypatch):
    (name,), merge, merges = summed(tmp_path), restoring.merge, []
    monkeypatch.setattr(restoring, "merge", lambda *given: merges.append(merge(*given)))
    assert_same(exact(Learner.load(tmp_path)), history[-1])
    assert len(merges) == TASKS - int(name[7:10]) < TASKS / 2
    assert audit_run(tmp_path).failures == []
    # Damage only costs time.
    (tmp_path / name).write_bytes(b"damaged")
    assert_same(exact(Learner.load(tmp_path)), history[-1])


def test_they_go_with_the_tasks_that_they_hold(history, tmp_path):
    (learner := Learner.load(tmp_path)).undo("t0")
    learner.save(tmp_path)
    assert summed(tmp_path) == []
    assert_same(exact(Learner.load(tmp_path)), history[0])
