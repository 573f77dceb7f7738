from contextlib import ExitStack

import pytest
import torch
from torch.nn.functional import cosine_similarity

import tiny
from parsp_mm import Learner, Lesson, ParspError
from parsp_mm.methods.baselines.data import Data
from parsp_mm.methods.baselines.o_lora import OrthogonalLora
from parsp_mm.protection.deltas import from_tensors
from parsp_mm.store.audit import audit_run
from parsp_mm.store.record import apart_file, update_file

TASKS = ("colours", "animals")


def taught(method):
    learner = tiny.learner(method={"lr": 1e-2} | method, training={"epochs": 4})
    for name in TASKS:
        learner.learn(tiny.task(name, metric="nll"))
    return learner


@pytest.mark.parametrize("name", ["o-lora", "data", "osf"])
def test_a_rival_learns_and_goes_on_from_its_stored_run_as_if_unbroken(name, model_folder, tmp_path, no_figures):
    first, second = (tiny.task(task, metric="nll") for task in TASKS)
    learner = Learner.from_pretrained(model_folder, method={"name": name, "lr": 1e-2, "replay": 0.1})
    assert learner.evaluate(first) > learner.learn(first)["colours"] + 0.5
    learner.save(tmp_path)
    loaded = Learner.load(tmp_path)
    assert loaded.evaluate(first) == learner.results["matrix"][0][0]
    assert loaded.learn(second)["animals"] == learner.learn(second)["animals"]
    assert tiny.hooks(learner.model) == 0
    assert tiny.weights(learner.model).keys() == tiny.weights(tiny.model()).keys()
    assert audit_run(tmp_path).failures == []


def test_o_loras_penalty_is_the_summed_overlap_and_lowers_it():
    def overlap(run):
        first, second = (from_tensors(run.tensors(update_file(stage))) for stage in (1, 2))
        return sum(float((first[key].values @ second[key].values.T).abs().sum()) for key in first)

    free, held = (taught({"name": "o-lora", "orthogonality": weight})._course for weight in (0, 0.5))
    assert overlap(held.run) < 0.5 * overlap(free.run)

    earlier = [from_tensors(held.run.tensors(update_file(stage))) for stage in (1, 2)]
    update = OrthogonalLora().begin(Lesson(adapter=held.backbone, rows=[], seed=0, earlier_deltas=lambda: earlier))
    with ExitStack() as undo:
        update.attach(undo)
        pairs = [
            (old, new)
            for key, delta in update.deltas().items()
            for task in earlier
            for old in task[key].values
            for new in delta.values
        ]
        assert update.penalty().item() == pytest.approx(
            0.5 * sum(abs(float(old @ new)) for old, new in pairs), rel=1e-4
        )


def test_simple_data_follows_its_rule_freezes_old_components_and_has_no_export(parsp, tmp_path, no_figures):
    course = (learner := taught({"name": "data", "form": "simple"}))._course
    before, after = (course.run.tensors(apart_file(stage)) for stage in (1, 2))
    matrix = course.backbone.blocks[1].output
    own = {name: after[f"{matrix.key}/{name}"] for name in ("down", "up", "keys", "attention", "weights")}
    assert all(torch.equal(own[name][:2], before[f"{matrix.key}/{name}"]) for name in ("keys", "attention", "weights"))
    assert own["weights"][2:].abs().min() > 0

    x = torch.randn(matrix.columns)
    components = zip(own["keys"], own["attention"], own["weights"], strict=True)
    low, high = 1 + sum(cosine_similarity(x * attention, key, dim=0) * weight for key, attention, weight in components)
    expected = (
        matrix.module(x) + low * own["up"][:, :2] @ own["down"][:2] @ x + high * own["up"][:, 2:] @ own["down"][2:] @ x
    )
    with Data(form="simple").answering(course.backbone, after):
        torch.testing.assert_close(matrix.module(x), expected, atol=1e-5, rtol=1e-4)

    with pytest.raises(ParspError, match="cannot be merged"):
        learner.export(tmp_path / "plain")
    learner.save(tmp_path / "run")
    done = parsp("export", tmp_path / "run", tmp_path / "plain")
    assert (done.status, "cannot be merged" in done.err, (tmp_path / "plain").exists()) == (2, True, False)


def test_osf_names_a_model_that_peft_cannot_serve():
    with pytest.raises(ParspError, match="Conv1D"):
        tiny.learner("gpt2", method="osf").learn(tiny.task("colours"))
