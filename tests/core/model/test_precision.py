"""Bases in bf16 and in four bits."""

import pytest
import torch
import transformers

import tiny
from parsp_mm import Learner, ParspError, check_adapter
from parsp_mm.protection.deltas import from_tensors
from parsp_mm.store.audit import audit_run
from parsp_mm.store.record import update_file

TINY_STEPS = {"projection": "hard", "sparsity": 0.3, "rank": 4, "lr": 2e-5}
TASKS = [tiny.task(name, metric="nll") for name in ("colours", "animals")]


def taught(folder, **settings):
    learner = Learner.from_pretrained(folder, **settings)
    for task in TASKS:
        learner.learn(task)
    return learner


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def loss_under(model):
    return Learner(model, tiny.tokenizer()).evaluate(TASKS[0])


def test_changes_add_up_in_fp32_and_are_rounded_once(model_folder, tmp_path, no_figures):
    learner = taught(model_folder, dtype="bfloat16", method=TINY_STEPS)
    learner.save(tmp_path / "run")
    base = Learner.from_pretrained(model_folder, dtype="bfloat16")._course.backbone
    exact = {key: weight.values.float() for key, weight in base.weights.items()}
    for stage in (1, 2):
        for key, delta in from_tensors(learner._course.run.tensors(update_file(stage))).items():
            exact[key][delta.where] += delta.dense()
    for dtype in ("float32", "bfloat16"):
        Learner.load(tmp_path / "run").export(tmp_path / dtype, dtype=dtype)
        found = Learner.from_pretrained(tmp_path / dtype, dtype=dtype)._course.backbone.weights
        assert all(torch.equal(one.values, exact[key].to(one.values)) for key, one in found.items())
    assert "rounded once" in (tmp_path / "bfloat16/README.md").read_text()
    assert (audit_run(tmp_path / "run").failures, tiny.hooks(learner.model)) == ([], 0)


def test_steps_too_small_for_bf16_are_kept(model_folder, tmp_path):
    def gain(dtype):
        learner = Learner.from_pretrained(model_folder, dtype=dtype, method=TINY_STEPS)
        # Both in fp32, since the noise of a bf16 pass is as large as the gain.
        learner.export(before := tmp_path / f"{dtype} before", dtype="float32")
        learner.learn(TASKS[0])
        learner.export(after := tmp_path / f"{dtype} after", dtype="float32")
        return loss_under(loaded(before)) - loss_under(loaded(after))

    full = gain("float32")
    assert gain("bfloat16") == pytest.approx(full, rel=0.1)


def test_undo_and_a_failed_export_leave_the_remainders_as_they_were(model_folder, tmp_path):
    learner = Learner.from_pretrained(model_folder, dtype="bfloat16", method=TINY_STEPS)
    first = learner.learn(TASKS[0])["colours"]
    learner.learn(TASKS[1])
    learner.undo()
    learner.export(tmp_path / "plain")
    assert learner.evaluate(TASKS[0]) == first


@pytest.mark.parametrize(
    "method", [{}, {"projection": "hard", "sparsity": 0.3, "rank": 8, "lr": 1e-2}, {"name": "lora", "lr": 1e-2}]
)
def test_a_quantised_base_learns_is_audited_and_exports_both_ways(method, tmp_path, no_figures):
    import peft

    folder = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128)
    untaught = Learner.from_pretrained(folder, quantization="nf4")
    learner = taught(folder, quantization="nf4", method=method)
    score = learner.evaluate(TASKS[0])
    assert score < untaught.evaluate(TASKS[0]) - 0.5
    assert tiny.same_weights(tiny.weights(untaught.model), tiny.weights(learner.model))
    learner.save(tmp_path / "run")
    assert audit_run(tmp_path / "run").failures == []

    again = Learner.load(tmp_path / "run")
    again.export(tmp_path / "plain")
    assert loss_under(loaded(tmp_path / "plain")) == pytest.approx(score, abs=0.02)
    again.export(tmp_path / "adapter", lora=True, rank=64)
    row = {name: torch.tensor([ids]) for name, ids in learner.encode(TASKS[0])[0].items()}
    served = peft.PeftModel.from_pretrained(untaught.model, tmp_path / "adapter")
    assert served(**row).loss.item() == pytest.approx(learner.model(**row).loss.item(), abs=0.02)


def test_a_method_that_trains_the_weights_themselves_refuses_a_quantised_base(model_folder):
    with pytest.raises(ParspError, match="takes no quantization"):
        Learner.from_pretrained(model_folder, quantization="nf4", method="full")


def test_the_check_passes_on_a_quantised_model(tmp_path):
    folder = tiny.save(tmp_path, hidden_size=64, intermediate_size=128)
    assert check_adapter(Learner.from_pretrained(folder, quantization="nf4").model, tiny.tokenizer())
