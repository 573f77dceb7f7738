import json
from collections import Counter

import pytest
import scipy.linalg
import torch

import tiny
import tiny_media
from parsp_mm import Learner, ParspError
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.protection import drift, moments
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.moments import Moments, kinds_of_positions, observe, upper_blocks
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.training.session import Session


def remembered(backbone, rows):
    return Moments(rows=99, positions=None, layer_share=0.3).remember(backbone, rows, 0)


def naive_keys(backbone, rows):
    """By kind, the last layer's neurons at every position, from the model's own forward pass."""
    keys, seen = {}, []
    with backbone.blocks[-1].output.module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for index, (row, kinds) in enumerate(zip(rows, kinds_of_positions(rows), strict=True)):
            backbone.model(torch.tensor([row.inputs]))
            for key, kind in zip(seen[-1].detach(), kinds, strict=True):
                if kind != "shared" or index == 0:
                    keys.setdefault(kind, []).append(key / key.norm())
    return {kind: torch.stack(some) for kind, some in keys.items()}


def second_moment(keys, energy):
    return sum(energy[kind] * keys[kind].T @ keys[kind] / len(keys[kind]) for kind in energy)


def test_the_moment_and_the_directions_are_those_of_the_formulas():
    backbone = tiny.adapter()
    old, new = tiny.encoded(backbone, "colours", 12), tiny.encoded(backbone, "animals", 12)
    memory, keys = remembered(backbone, old), naive_keys(backbone, new)
    moment = second_moment(naive_keys(backbone, old), moments.ENERGY)
    torch.testing.assert_close(memory.tensors["2.mlp_out.moment"], moment, atol=1e-4, rtol=1e-3)

    held = second_moment(keys, {"prompt": moments.ENERGY["prompt"], "shared": len(keys["shared"])})
    against = moment + held + torch.eye(80) * moments.RIDGE / 80
    wanted = second_moment(keys, {kind: moments.ENERGY[kind] for kind in ("deciding", "answer")})
    (activity,) = observe(backbone, upper_blocks(backbone, 0.3), new, None, 0).values()
    found = memory.directions("2.mlp_out", activity, 10, 0)
    gains = scipy.linalg.eigh(wanted.double().numpy(), against.double().numpy(), eigvals_only=True)[::-1][:10]
    assert found.gains.tolist() == pytest.approx(gains, rel=1e-2)
    torch.testing.assert_close(found.vectors @ against @ found.vectors.T, torch.eye(10), atol=1e-2, rtol=0)


def test_the_scale_is_the_length_of_the_residual_stream_over_that_of_the_units():
    backbone = tiny.adapter()
    rows, (block,) = tiny.encoded(backbone, "colours", 1), upper_blocks(backbone, 0.3)
    lengths = []
    for module in (block.residual, block.output.module):
        with module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].detach().norm(dim=-1).median())):
            backbone.model(torch.tensor([rows[0].inputs]))
    scale = remembered(backbone, rows).tensors[f"{block.output.source}.scale"]
    assert float(scale) == pytest.approx(float(lengths[0] / lengths[1]), rel=1e-4)


def test_the_sketch_estimates_the_disturbance():
    backbone = tiny.adapter()
    memory = remembered(backbone, rows := tiny.encoded(backbone, "colours", 12))
    energy = {kind: moments.ENERGY[kind] for kind in ("deciding", "answer")}
    moment = second_moment(naive_keys(backbone, rows), energy) / sum(energy.values())
    change = torch.randn(48, 80, generator=torch.Generator().manual_seed(0))
    exact = (change @ moment @ change.T).trace().sqrt() / memory.tensors["2.mlp_out.scale"]
    assert memory.disturbance({"2.mlp_out.0": Delta(values=change)}) == pytest.approx([float(exact)], rel=0.35)


def test_drift_is_the_divergence_from_the_base(monkeypatch):
    base, other = tiny.adapter(), tiny.adapter()
    other.blocks[-1].output.weight.values.mul_(1.5)
    monkeypatch.setattr(drift, "ANSWER_TOKENS", 6)
    stored = drift.base_answers(base, packaged_prompts("drift")[:3])
    parts, terms = stored["tokens"].split(stored["lengths"].sum(dim=1).tolist()), []
    for tokens, (start, _) in zip(parts, stored["lengths"], strict=True):
        before, after = (one.model(tokens[None, :-1]).logits[0, start - 1 :].log_softmax(1) for one in (base, other))
        terms += (before.exp() * (before - after)).sum(dim=1).tolist()
    exact = sum(terms) / len(terms)
    assert drift.drift(base, stored) == pytest.approx(0, abs=1e-6)
    assert 0.9 * exact < drift.drift(other, stored) <= exact + 1e-6


def test_no_update_passes_the_bound_and_the_audit_holds_it_to_that(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, method={"max_disturbance": 0.01})
    learner.learn(tiny.task("colours"))
    task = learner._course.record.tasks[0]
    assert max(task.disturbance.values()) == pytest.approx(0.01, rel=1e-3)
    learner.save(tmp_path)
    assert (audit_run(tmp_path).promises, audit_run(tmp_path).failures) == (("region", "bounded disturbance"), [])
    task.method["max_disturbance"] = 0.005
    learner.save(tmp_path)
    assert "it disturbs the model's own conversations by 0.01" in audit_run(tmp_path).failures[0]


def test_a_region_that_stays_is_stored_once(tmp_path):
    learner = tiny.learner(method={}, training={"epochs": 1})
    for name in ("colours", "animals"):
        learner.learn(tiny.task(name))
    learner.save(tmp_path)
    region = learner._course.record.tasks[1].region
    stored = json.loads((tmp_path / "run.json").read_text())
    assert [task["region"] for task in stored["tasks"]] == [region, "as before"]
    assert [task.region for task in RunFolder.open(tmp_path).record.tasks] == [region, region]


@pytest.mark.parametrize("key", [{"rank": 127}, {"optimiser": "sgd"}, {"sparsity": 0.05}])
def test_no_key_chooses_the_projection_in_silence(key):
    with pytest.raises(ParspError, match=f"method.{min(key)} is a key of projection: hard"):
        tiny.learner(method=key)
    assert tiny.learner(method=key | {"projection": "hard"})._course.method.projection == "hard"


def test_no_key_is_ignored(parsp, config):
    with pytest.raises(ParspError, match="max_disturbance is a key of projection: damped"):
        Learner(tiny_media.model("idefics3"), tiny_media.processor("idefics3"), method={"max_disturbance": 0.5})
    with pytest.raises(ParspError, match="weight_decay has no effect"):
        tiny.learner().configure(training={"weight_decay": 0.1})
    assert "is a key of projection: hard" in parsp("run", config, "--dry-run", "--set", "method.rank=4").err


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_it_learns_on_other_layouts(family):
    learner, task = tiny.learner(family, method={"max_disturbance": 1}), tiny.task("colours", metric="nll")
    before = learner.evaluate(task)
    assert learner.learn(task)["colours"] < before
    assert learner.results["drift"][0] > 0


def test_a_small_task_is_restrained_to_its_allowance_but_never_out_of_an_answer():
    def taught(allowance, **keys):
        learner = tiny.learner(method={"allowance": allowance, "max_disturbance": 1} | keys, training={"batch_size": 8})
        learner.learn(tiny.task("colours"))
        return learner._course.record.tasks[0]

    unanswered = taught(0.003, lr=1e-4)
    assert unanswered.train_score == 0
    assert unanswered.disturbance["the model's own conversations"] == pytest.approx(0.003, rel=0.03)
    assert taught(0.003, **tiny.METHOD).train_score >= taught(None, **tiny.METHOD).train_score > 50


def test_another_trainers_gradients_carry_the_penalty():
    with Session(tiny.learner(method={})._course, tiny.task("colours")) as session:
        for parameter in session.parameters:
            torch.nn.init.normal_(parameter, std=0.01)
        expected = torch.autograd.grad(session.update.penalty(), session.parameters)
        session.hand_over()
        sum(0 * parameter.sum() for parameter in session.parameters).backward()
        torch.testing.assert_close(
            [parameter.grad for parameter in session.parameters], list(expected), atol=0, rtol=1e-4
        )


@pytest.mark.parametrize("seed", range(5))
def test_a_few_calibration_rows_hold_each_answer_in_its_share(seed):
    answers = [1] * 40 + [2] * 10 + [3] * 10 + list(range(100, 140))
    rows = [Encoded.of((at,), (answer,)) for at, answer in enumerate(answers)]
    chosen = across_answers(rows + rows[-1:] * 50, 10, seed)
    assert Counter(min(row.targets[0], 100) for row in chosen) == {1: 4, 2: 1, 3: 1, 100: 4}
    assert across_answers(rows + rows, 100, seed) == rows
