from contextlib import ExitStack

import pytest
import torch

import tiny
from parsp_mm import Learner, Lesson, ParspError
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


@pytest.mark.parametrize("name", ["o-lora", "data", "osf", "wise-ft", "kl-lora", "keep-lora"])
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


def test_data_has_no_export(parsp, tmp_path, no_figures):
    learner = taught({"name": "data"})
    with pytest.raises(ParspError, match="cannot be merged"):
        learner.export(tmp_path / "plain")
    learner.save(tmp_path / "run")
    done = parsp("export", tmp_path / "run", tmp_path / "plain")
    assert (done.status, "cannot be merged" in done.err, (tmp_path / "plain").exists()) == (2, True, False)


def test_osf_names_a_model_that_peft_cannot_serve():
    with pytest.raises(ParspError, match="Conv1D"):
        tiny.learner("gpt2", method="osf").learn(tiny.task("colours"))


def changes(learner, stage):
    return {key: one.dense() for key, one in from_tensors(learner._course.run.tensors(update_file(stage))).items()}


def test_data_follows_its_authors_rule_with_a_scale_for_each_token():
    course = taught({"name": "data", "components": 3})._course
    before, after = (course.run.tensors(apart_file(stage)) for stage in (1, 2))
    assert torch.equal(after["group 0"][:, :, :3], before["group 0"]) and after["group 0"].shape[2] == 6
    matrix, seen = course.backbone.blocks[3].output, {}
    course.backbone.layouts[0].layer.register_forward_pre_hook(lambda _, args: seen.update(h=args[0][0, -1]))
    with course.answering():
        matrix.module.register_forward_hook(lambda _, args, out: seen.update(x=args[0][0, -1], y=out[0, -1]))
        course.backbone.model(torch.tensor([[5, 9, 40]]))
    expected, down, up = matrix.weight.values @ seen["x"], after[f"{matrix.key}/down"], after[f"{matrix.key}/up"]
    for (a, k, w), ranks in zip(after["group 0"], (slice(4), slice(4, None)), strict=True):
        q = a @ seen["h"] / (a @ seen["h"]).norm()
        v = sum(q[j] * (k[j] / k[j].norm()).sum() / len(k[j]) ** 0.5 * w[j] for j in range(6))
        expected = expected + v.sum().sigmoid() * up[:, ranks] @ down[ranks] @ seen["x"]
    torch.testing.assert_close(seen["y"], expected, atol=1e-5, rtol=1e-4)


def test_o_lora_trains_queries_and_values():
    assert len(changes(taught({"name": "o-lora"}), 2)) == 3 * 2


def test_wise_ft_merges_a_share_of_loras_update():
    whole, part = (changes(taught(method), 1) for method in ({"name": "lora"}, {"name": "wise-ft", "share": 0.25}))
    assert all(torch.allclose(part[key], 0.25 * change) for key, change in whole.items())


def test_the_kl_loss_lowers_the_drift():
    methods = {"name": "lora"}, {"name": "kl-lora", "kl_weight": 10, "samples_per_step": 8}
    free, held = (taught(method).results["drift"][-1] for method in methods)
    assert held < 0.5 * free


def test_keep_lora_avoids_the_strongest_directions_of_the_weights():
    base = tiny.adapter().weights
    for key, change in changes(taught({"name": "keep-lora", "rank": 2, "threshold": 0.3}), 1).items():
        strongest = torch.linalg.svd(base[key].values).Vh[0]
        assert (change @ strongest).norm() < 0.5 * change.norm() / len(strongest) ** 0.5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_osf_leaves_the_strongest_directions_alone(dtype, model_folder):
    learner = Learner.from_pretrained(model_folder, dtype=dtype, method={"name": "osf", "lr": 1e-2})
    base = {key: weight.exact().clone() for key, weight in learner._course.backbone.weights.items()}
    learner.learn(tiny.task("colours", metric="nll"))
    for key, change in changes(learner, 1).items():
        strongest = torch.linalg.svd(base[key]).Vh[0]
        # Not nothing, since Adam bends a projected gradient.
        assert (change @ strongest).norm() < 0.6 * change.norm() / len(strongest) ** 0.5


def test_masking_again_keeps_the_printed_method_inside_its_region(model_folder, tmp_path, no_figures):
    for again in (False, True):
        method = {"name": "parsp-paper", "sparsity": 0.3, "rank": 8, "mask_again": again}
        learner = Learner.from_pretrained(model_folder, method=method)
        learner.learn(tiny.task("colours"))
        learner.save(tmp_path / str(again))
        assert any("region" in failure for failure in audit_run(tmp_path / str(again)).failures) != again
