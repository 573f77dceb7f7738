"""Every registered text adapter, on its real transformers class."""

import pytest
import torch

import tiny
from parsp_mm import Learner, check_adapter, registry
from parsp_mm.model.adapter import ClassifierAdapter
from parsp_mm.model.media_adapter import MediaAdapter
from parsp_mm.store.audit import audit_run
from parsp_mm.training.checks.check import QUICK, THOROUGH, check_before_training

NOT_TEXT = MediaAdapter, ClassifierAdapter
FAMILIES = [
    name
    for name, adapter in registry.adapters.entries().items()
    if not issubclass(adapter, NOT_TEXT) or getattr(adapter, "is_text_first", False)
]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_check_passes_and_leaves_the_model_alone(family):
    model = tiny.model(family)
    before = tiny.weights(model)
    assert check_adapter(model, tiny.tokenizer()) == [*QUICK, *THOROUGH]
    assert tiny.same_weights(before, tiny.weights(model))
    assert tiny.hooks(model) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_two_tasks_are_learned_audited_and_reloaded(family, tmp_path, no_figures):
    learner = Learner.from_pretrained(tiny.save(tmp_path / "model", family), method=tiny.METHOD, training={"epochs": 3})
    before = tiny.weights(learner.model)
    learner.protect(tiny.task("sizes", 4))
    for name in ("colours", "animals"):
        task = tiny.task(name, metric="nll")
        assert learner.evaluate(task) > learner.learn(task)[name] + 0.5
    learner.save(tmp_path / "run")

    after = tiny.weights(learner.model)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert not [
        name
        for name in changed
        if any(part in name for part in ("vis", ".experts.gate", "mlp.gate.", "embed", "norm", "bias"))
    ]
    assert audit_run(tmp_path / "run").failures == []
    assert tiny.same_weights(after, tiny.weights(Learner.load(tmp_path / "run").model))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_families_without_plain_attention_lose_shared_prefixes(family):
    adapter = tiny.adapter(family)
    adapter.shares_prefixes = True
    check_before_training(adapter)
    # Gemma 2 caps its attention logits, which older releases of transformers leave out. gpt-oss has sinks.
    capped = () if adapter.model._supports_sdpa else ("gemma2",)
    assert adapter.can_share(8) == (not family.startswith(("qwen3_5", "qwen3_next", "lfm2", "gpt_oss", *capped)))


def test_layers_with_linear_attention_offer_their_ffn():
    assert [block.key for block in tiny.adapter("qwen3_5_text").blocks] == ["0.ffn", "1.attention", "1.ffn", "2.ffn"]


def test_the_run_says_where_routed_experts_stay_frozen(capsys):
    tiny.learner("qwen2_moe")
    assert "routed experts of 3 layers" in capsys.readouterr().err


def test_with_frozen_experts_a_model_learns_through_attention(capsys):
    model = tiny.model("qwen3_moe", mlp_only_layers=[])
    learner = Learner(model, tiny.tokenizer(), method=tiny.HARD | {"sparsity": 0.9, "experts": False})
    task = tiny.task("colours", metric="nll")
    assert learner.evaluate(task) > learner.learn(task)["colours"]
    assert "not the 90.00% allowed" in capsys.readouterr().err


def test_fused_rows_lie_where_the_model_reads_them():
    attention, ffn = tiny.adapter("phi3").blocks[:2]
    assert ffn.slices([3])[0].index.tolist() == [3, 80 + 3]
    # Heads 2 and 3 share the second key head and the second value head; each head has 12 rows.
    assert attention.slices([2, 3])[0].index.tolist() == [*range(24, 48), *range(60, 72), *range(84, 96)]
    assert attention.slices([2])[0].index.tolist() == list(range(24, 36))
