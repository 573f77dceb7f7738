import pytest
import torch

import tiny
from parsp_mm import Learner
from parsp_mm.model.tracing import Trace
from parsp_mm.store.audit import audit_run


def test_a_neuron_is_its_experts_own_on_routed_tokens_and_silent_on_the_others():
    backbone = tiny.adapter("mixtral")
    backbone.open_experts()
    moe, wide = backbone.layouts[1].layer.mlp, backbone.layouts[1].blocks[-1].output.module
    with backbone.batch(tiny.encoded(backbone)) as batch:
        found = Trace(len(batch.answer_positions))
        found.record(backbone, batch, batch.answer_positions, [moe, wide])
    for state, activations in zip(found.inputs[moe], found.inputs[wide], strict=True):
        _, shares, chosen = moe.gate(state[None])
        expected = torch.zeros(4, 24)
        for share, expert in zip(shares[0], chosen[0], strict=True):
            gate, up = (moe.experts.gate_up_proj[expert] @ state).chunk(2)
            expected[expert] = share * torch.nn.functional.silu(gate) * up
        torch.testing.assert_close(activations, expected.flatten(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "olmoe"])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [({}, "float32"), ({"projection": "hard", "sparsity": 0.3, "rank": 6, "lr": 1e-2}, "float32"), ({}, "bfloat16")],
)
def test_routed_experts_learn_two_tasks_behind_a_frozen_router(family, method, dtype, tmp_path, no_figures):
    learner = Learner.from_pretrained(tiny.save(tmp_path / "model", family), method=method, dtype=dtype)
    before = tiny.weights(learner.model)
    for name in ("colours", "animals"):
        task = tiny.task(name, metric="nll")
        assert learner.evaluate(task) > learner.learn(task)[name] + 0.3
    learner.save(tmp_path / "run")
    after = tiny.weights(learner.model)
    changed = [name for name in after if not torch.equal(before[name], after[name])]
    assert any(name.endswith("experts.down_proj") for name in changed)
    assert not any("mlp.gate." in name for name in changed)
    assert audit_run(tmp_path / "run").failures == []
    assert tiny.hooks(learner.model) == 0
    assert Learner.load(tmp_path / "run").evaluate(task) == learner.evaluate(task)
