"""Every family's exports give the run's logits and stop, by the card's own code, in a process that never imports us."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, Task, registry
from parsp_mm.model.adapter import ClassifierAdapter
from parsp_mm.model.decoding import decode_greedily

SERVER = """
import json, re, sys, torch
found = {}
for job in json.loads(sys.stdin.read()):
    card = open(job["folder"] + "/README.md").read()
    code = re.search(r"```python\\n(.*?)```", card, re.DOTALL)[1].replace('"."', repr(job["folder"]), 1)
    code = re.sub(r"(?m)^base = .*", "base = " + repr(job["base"]), code).replace("=256", "=2")
    exec(code if job["takes_text"] else code.partition("start, tokens =")[0], names := {})
    request = re.search(r"```json\\n(.*?)```", card, re.DOTALL)[1].replace("YOUR PROMPT", "what")
    request = json.loads(request.replace("YOUR IMAGE FILE", job["image"]))
    start, output = names["generate"](**request, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    found[job["folder"]] = output.sequences[0, start:].tolist(), output.logits[0][0].tolist()
assert "parsp_mm" not in sys.modules
print(json.dumps(found))
"""
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}
OWN_CLASSES = ("FLMAudio", "parsp_joined_speech")
ADAPTERS = {name: one for name, one in registry.adapters.entries().items() if not issubclass(one, ClassifierAdapter)}
# The others differ from a family that is here only in how they word a place, or in what is not loaded.
FAMILIES = [name for name in ADAPTERS if name in {*tiny.CONFIGS, *tiny_media.CONFIGS} or name.endswith("-thinking")]
SETTINGS = {"system": "Be brief.", "method": {"name": "lora", "lr": 2e-2, "rank": 4}, "training": {"epochs": 8}}


def taught(name, folder, picture, **settings):
    if not folder.exists():
        (tiny_media if name in {*tiny_media.CONFIGS, *tiny_media.TYPES} else tiny).save(folder, name)
    # As many published checkpoints do.
    shipped = json.loads((folder / "generation_config.json").read_text())
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "_from_model_config": False}
    (folder / "generation_config.json").write_text(json.dumps(shipped | sampling))
    learner = Learner.from_pretrained(folder, adapter=name, **SETTINGS, **settings)
    row = Example("what", "red", image=picture if "image" in learner._course.backbone.media else None)
    learner.learn(Task("t", [row], instruction="Name it."))
    return learner, Task("t", [row], instruction="Name it.").rows("train")[0]


def in_mxfp4(folder):
    """Random four-bit codes with their scales, under the names that gpt-oss has."""
    tiny.save(folder, "gpt_oss", hidden_size=64, intermediate_size=32)
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), generator=random).byte()
        tensors[f"{name}_scales"] = torch.full((experts, rows, columns // 32), 122, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_no_family_is_left_out():
    assert {name for name in ADAPTERS if name not in FAMILIES} <= set(tiny_media.TYPES)


def test_every_familys_exports_answer_as_the_run_does_without_us(tmp_path):
    picture, jobs, expected, ended = tiny_media.pictures(tmp_path / "pictures")["red"], [], {}, 0
    in_mxfp4(tmp_path / "mxfp4")
    tiny.save(tmp_path / "nf4", "gemma4", text_config=tiny.CONFIGS["gemma4"]["text_config"] | WHOLE_BLOCKS)
    cases = [(name, name, {}) for name in FAMILIES if name not in OWN_CLASSES]
    cases += [("gemma4", "nf4", {"quantization": "nf4"}), ("gpt_oss", "mxfp4", {})]
    for name, case, settings in cases:
        learner, example = taught(name, base := tmp_path / case, picture, **settings)
        backbone = learner._course.backbone
        row = backbone.encode(example)
        with torch.no_grad(), backbone.batch([row], plain=True) as batch:
            logits = backbone.logits(batch.inputs, batch.answer_positions)
        (answer,) = decode_greedily(backbone, [row], 6)
        ended += answer.has_ended
        for lora in (False, True):
            learner.export(folder := tmp_path / f"{case}-{lora}", lora=lora)
            jobs.append(
                {
                    "folder": str(folder),
                    "base": str(base),
                    "image": str(picture),
                    "takes_text": backbone.prompts_are_causal,
                }
            )
            expected[str(folder)] = answer, backbone.prompter.stop_tokens, logits[0]
    done = subprocess.run([sys.executable, "-c", SERVER], input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    for folder, (answer, stops, logits) in expected.items():
        tokens, served = found[folder]
        assert tokens in ([[*answer, stop] for stop in stops] if answer.has_ended else [answer]), folder
        # On some CPUs, bitsandbytes serves in bf16.
        assert torch.dist(torch.tensor(served), logits) < (0.03 if "nf4-True" in folder else 1e-4) * logits.norm(), (
            folder
        )
    assert ended > 0.9 * len(cases), "too few have learned to stop"


@pytest.mark.parametrize("name", OWN_CLASSES)
def test_the_card_of_a_class_that_transformers_lacks_imports_it(name, tmp_path):
    taught(name, tmp_path / "base", None)[0].export(tmp_path / "out", lora=True)
    assert "\nimport parsp_mm.adapters." in (tmp_path / "out/README.md").read_text()


def test_mxfp4_is_not_quantised_again(tmp_path):
    with pytest.raises(ParspError, match="stored in MXFP4"):
        Learner.from_pretrained(in_mxfp4(tmp_path), quantization="nf4")


def test_routed_experts_that_learn_reach_the_adapter_and_those_in_nf4_are_named(tmp_path, capsys):
    learner = Learner.from_pretrained(base := tiny.save(tmp_path / "base", "mixtral"), training={"epochs": 1})
    learner.learn(tiny.task("colours", 8, metric="nll"))
    learner.export(tmp_path / "out", lora=True)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["target_parameters"]
    Learner.from_pretrained(base, quantization="nf4", method="lora")
    assert "cannot quantise fused experts" in capsys.readouterr().err
