import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from parsp_mm import Learner, ParspError
from parsp_mm.store.audit import audit_run

pytestmark = pytest.mark.usefixtures("no_figures")


def adapted(base, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(3, 20)[None]).logits


def test_a_run_goes_on_from_an_adapter_and_exports_one_for_the_original_base(parsp, config, model_folder, tmp_path):
    start = adapted(model_folder, use_rslora=True, rank_pattern={"down_proj": 2}, lora_alpha=1)
    start.save_pretrained(adapter := tmp_path / "adapter")
    options = ["--set", f"model={adapter}", "--set", "training.epochs=1"]
    run, out = tmp_path / "run", tmp_path / "out"
    assert parsp("run", config, "--out", run, *options).status == 0
    assert "already finished" in parsp("run", config, "--out", run, *options).err
    assert parsp("run", run, "--dry-run").status == 0
    shutil.rmtree(adapter)
    assert "adapter" in parsp("run", run, "--dry-run").err
    assert torch.allclose(logits(Learner.load(run, after="base").model), logits(start), atol=1e-3)
    assert audit_run(run).failures == [] and parsp("export", run, out, "--lora").status == 0
    served = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), out)
    assert torch.allclose(logits(served), logits(Learner.load(run).model), atol=1e-3)
    assert not torch.allclose(logits(served), logits(start), atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text"])
def test_a_learner_takes_a_peft_model(family, tmp_path):
    start = adapted(tiny.save(tmp_path / "base", family), lora_alpha=1, fan_in_fan_out=family == "gpt2")
    before = logits(start)
    learner = Learner(start, tiny.tokenizer(), method=tiny.HARD, training={"epochs": 1})
    assert torch.allclose(logits(learner.model), before, atol=1e-3)
    learner.learn(tiny.task("colours", 4))
    learner.export(tmp_path / "out", lora=True)
    learner.undo()
    assert torch.allclose(logits(learner.model), before, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_what_is_not_plain_lora_is_refused_and_left_as_it_was(tmp_path, options):
    before = logits(start := adapted(tiny.save(tmp_path, tie_word_embeddings=True), **options))
    with pytest.raises(ParspError, match="merge_and_unload"):
        Learner(start, tiny.tokenizer())
    assert torch.equal(logits(start), before)
