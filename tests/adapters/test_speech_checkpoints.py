"""Checkpoints that are laid out otherwise than the model that is trained."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import tiny_media
from parsp_mm import Example, Learner
from parsp_mm.data.media.sounds import load_sound
from parsp_mm.training.checks.layout import answer_logits


def test_the_thinker_is_taken_from_a_whole_omni_checkpoint(parsp, tmp_path):
    thinker = tiny_media.model("qwen2_5_omni_thinker")
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker.config.to_dict(), enable_audio_output=False)
    whole = transformers.Qwen2_5OmniForConditionalGeneration(config)
    whole.thinker.load_state_dict(thinker.state_dict())
    whole.save_pretrained(tmp_path)
    tiny_media.processor("qwen2_5_omni_thinker").save_pretrained(tmp_path)
    assert parsp("check", tmp_path).status == 0
    assert tiny.same_weights(tiny.weights(Learner.from_pretrained(tmp_path).model), tiny.weights(thinker))


def test_flm_audio_loads_as_published_without_running_its_code(tmp_path):
    folder = tiny_media.save(tmp_path / "model", "FLMAudio")
    weights = load_file(folder / "model.safetensors")
    assert "model.layers.0.self_attn.q_proj.bias" in weights and "model.layers.0.self_attn.o_proj.bias" not in weights
    save_file(weights | {"aud_output_layers.mlp.gate_proj.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    config = {
        key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "rope" not in key
    }
    config |= {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}, "aud_depthgpt": {}}
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('it ran')")
    codec = (folder / "codec").rename(tmp_path / "mimi")
    adapter = Learner.from_pretrained(folder, processor={"codec": str(codec)})._course.backbone

    # The published interface, step by step, on a plain Llama.
    example = Example("what", "a", audio=tiny_media.clips(tmp_path)["blue"])
    samples = torch.tensor(load_sound(example.audio, 24000))[None, None]
    codes = tiny_media.mimi().eval().encode(samples, num_quantizers=8).audio_codes[0]
    assert len(codes.unique()) > 4
    before, after = (adapter.prompter.tokens(part) for part in adapter.render(example).split("<|audio|>"))
    frames, steps = codes.shape[1], []
    for at, word in enumerate([*before, *[tiny.VOCABULARY - 1] * (frames + 1), *after], start=-len(before)):
        total = weights["model.embed_tokens.text_embeddings.weight"][word]
        for channel in range(8):
            frame = at - (channel > 0)
            heard = codes[channel, frame] if 0 <= frame < frames else 16
            total = total + weights[f"model.embed_tokens.aud_listen_embeddings.{channel}.weight"][heard]
            total = total + weights[f"model.embed_tokens.aud_speak_embeddings.{channel}.weight"][16]
        steps.append(0.5 * total)
    plain = tiny.model(attention_bias=True, rope_theta=500.0)
    silent = {name: 0 * bias for name, bias in plain.state_dict().items() if name.endswith("o_proj.bias")}
    assert plain.load_state_dict(weights | silent, strict=False).missing_keys == ["model.embed_tokens.weight"]
    expected = plain(inputs_embeds=torch.stack(steps)[None]).logits[0, -1] * 3 / 4
    torch.testing.assert_close(answer_logits(adapter, [adapter.encode(example)])[0], expected, atol=1e-4, rtol=1e-4)
