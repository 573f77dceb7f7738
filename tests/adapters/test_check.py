"""Wrong adapters are caught, and models that cannot be served are refused."""

import json
from typing import ClassVar

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import tiny
from parsp_mm import Adapter, Learner, ParspError, check_adapter
from parsp_mm.adapters.gemma import Gemma, Gemma3WithVision
from parsp_mm.adapters.gpt2 import Gpt2
from parsp_mm.adapters.phi3 import Phi3
from parsp_mm.adapters.qwen import QwenMoe


class SharedExpertWithoutGate(QwenMoe):
    dropped: ClassVar = {"mlp_scale_gate": None}

    def layer_fields(self, layer):
        return super().layer_fields(layer) | self.dropped


SWAPPED = {"attn_post_norm": "pre_feedforward_layernorm", "mlp_norm": "post_attention_layernorm"}
TOWER = {"decoder": "model.vision_tower", "layers": "encoder.layers", "final_norm": "post_layernorm"}
TOWER_LAYER = {"attn_out": None, "mlp_norm": "layer_norm2", "mlp_in": ("mlp.fc1",), "mlp_out": "mlp.fc2"}
UNDECLARED_TOWER = TOWER | TOWER_LAYER | {"frozen_encoders": (), "mlp_post_norm": None}

WRONG = {
    "norms swapped": ("gemma2", Gemma, SWAPPED, "mlp_norm"),
    "post-norms missed": ("gemma2", Gemma, {"mlp_post_norm": None}, "mlp_post_norm"),
    "input norm for the FFN's": ("llama", Adapter, {"mlp_norm": "input_layernorm"}, "mlp_norm"),
    "not a parallel residual": ("llama", Adapter, {"mlp_norm": None}, "mlp_norm"),
    "soft cap missed": ("gemma2", Gemma, {"logit_cap": None}, "logit_cap"),
    "soft cap that is never applied": ("gemma3", Gemma3WithVision, {"logit_cap": 5.0}, "logit_cap"),
    "wrong final norm": ("llama", Adapter, {"final_norm": "layers.2.input_layernorm"}, "final_norm"),
    "fused qkv offset": ("phi3", Phi3, {"qkv_order": "kvq"}, "qkv_order"),
    "qkv not interleaved": ("gpt2", Gpt2, {"interleaved_qkv": True}, "interleaved_qkv"),
    "fused mlp offset": ("phi3", Phi3, {"interleaved_mlp": True}, "interleaved_mlp"),
    "wrong head count": ("llama", Adapter, {"heads": 8}, "heads"),
    "matrix of another block": ("gpt2", Gpt2, {"mlp_out": "attn.c_proj"}, "mlp_out"),
    "not a linear layer": ("llama", Adapter, {"mlp_out": "mlp"}, "mlp_out"),
    "path into a tower": ("gemma3", Gemma3WithVision, TOWER, "decoder"),
    "path into an undeclared tower": ("gemma3", Gemma3WithVision, UNDECLARED_TOWER, "decoder"),
    "gate of a shared expert missed": ("qwen2_moe", SharedExpertWithoutGate, {}, "mlp_scale_gate"),
}


@pytest.mark.parametrize(("family", "base", "fields", "named"), WRONG.values(), ids=WRONG)
def test_a_wrong_adapter_is_caught_before_training_and_the_field_named(family, base, fields, named):
    model = tiny.model(family)
    before = tiny.weights(model)
    with pytest.raises(ParspError, match=rf"`{named}`.*Modules there: \w"):
        Learner(model, tiny.tokenizer(), adapter=type("Wrong", (base,), fields))
    assert tiny.same_weights(before, tiny.weights(model))


def test_a_missing_path_lists_the_modules_that_exist(parsp, tmp_path):
    outcome = parsp("check", tiny.save(tmp_path, "starcoder2"))
    assert outcome.status == 1
    assert all(part in outcome.out for part in ("'starcoder2'", "`mlp_in`", "mlp.gate_proj", "mlp.c_fc, mlp.c_proj"))


def test_the_command_prints_what_it_proved(parsp, model_folder):
    outcome = parsp("check", model_folder)
    assert (outcome.status, outcome.out.count("ok ")) == (0, 8)


def test_a_misspelt_adapter_is_a_mistake_and_not_a_result(parsp, model_folder):
    outcome = parsp("check", model_folder, "--adapter", "lama")
    assert outcome.status == 2
    assert "Did you mean 'llama'" in outcome.err


def test_an_unregistered_model_with_the_standard_layout_works_and_says_so(capsys):
    learner = tiny.learner("helium")
    assert "No adapter is registered for 'helium'" in capsys.readouterr().err
    task = tiny.task("colours", metric="nll")
    assert learner.evaluate(task) > learner.learn(task)["colours"]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_check_passes_in_bf16(family):
    assert len(check_adapter(tiny.model(family).bfloat16(), tiny.tokenizer())) == 8


def test_the_check_does_not_depend_on_the_tokenizer_knowing_english():
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(["?", "!", *"abcdefg"])}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="!", unk_token="?")
    assert len(check_adapter(tiny.model(initializer_range=0.02), tokenizer)) == 8


def test_a_module_that_is_not_linear_fails_the_check():
    model = tiny.model()
    for layer in model.model.layers:
        linear = layer.mlp.up_proj
        linear.forward = lambda x, linear=linear: 2 * torch.nn.functional.linear(x, linear.weight)
    with pytest.raises(ParspError, match="merging an update changes the logits"):
        check_adapter(model, tiny.tokenizer(), adapter="llama")


def test_models_that_cannot_be_served_are_refused_with_the_reason(tmp_path):
    quantised = tiny.save(tmp_path / "quantised")
    settings = json.loads((quantised / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "gptq"}}))
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    reasons = {
        quantised: r"'llama' checkpoint is quantised \(gptq\)",
        tiny.save(tmp_path / "bert", "bert"): "'bert' is an encoder-only model",
        tmp_path / "t5": "'t5' is an encoder-decoder model",
        tmp_path / "vit": "'vit' is not a causal language model",
    }
    for folder, reason in reasons.items():
        for adapter in ("auto", "llama"):
            with pytest.raises(ParspError, match=reason):
                Learner.from_pretrained(folder, adapter=adapter)


def test_pickled_weights_are_never_loaded(tmp_path):
    folder = tiny.save(tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ParspError, match="safetensors"):
        Learner.from_pretrained(folder)


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    tiny.model().model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ParspError, match=r"lacks weights.*lm_head"):
        Learner.from_pretrained(tmp_path)
