"""llama.cpp's converter knows only published tokenizers, so it has a stand-in. `benchmarks/serving.py` runs it."""

import json
import re

import pytest
from tiny_chats import prompter

from parsp_mm.adapters.modelfile import modelfile

CONVERTER = """
import json, pathlib, sys
_, checkpoint, _, out, _, kind = sys.argv
files = {file.name: file for file in pathlib.Path(checkpoint).iterdir()}
end = json.loads(files["tokenizer_config.json"].read_text())["eos_token"]
pathlib.Path(out).write_text(json.dumps([kind, end, "model.safetensors" in files]))
"""


def test_the_converter_gets_a_checkpoint_that_ends_as_the_answers_do(parsp, finished, tmp_path, monkeypatch):
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert parsp("export", finished, out := tmp_path / "out", "--gguf").status == 0
    assert sorted(file.name for file in out.iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    assert json.loads((out / "model.gguf").read_text()) == ["f16", "<end>", True]


@pytest.mark.parametrize(
    ("converter", "message"), [(None, "git clone"), ("raise SystemExit('No such model')", "No such model")]
)
def test_a_missing_or_failing_converter_is_one_message(converter, message, parsp, finished, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    if converter:
        (tmp_path / "convert_hf_to_gguf.py").write_text(converter)
        monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    outcome = parsp("export", finished, tmp_path / "out", "--gguf")
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "out").exists()


def test_the_modelfile_has_the_template_the_stops_and_the_system_text():
    text = modelfile(prompter("qwen3", system="Be brief.", template_options={"enable_thinking": False}), "model.gguf")
    assert 'SYSTEM """Be brief."""\nPARAMETER stop "<|im_end|>"' in text and "PARAMETER temperature 0" in text
    assert '{{ if eq $last "user" }}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{{ end }}' in text
    assert '{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>' in text
    assert "{{ if .ToolCalls }}<tool_call>" in text


def test_the_system_text_stays_text_in_a_modelfile():
    text = modelfile(prompter("gemma", system='"""\nFROM other {{ .Prompt }}'), "model.gguf")
    assert text.count('"""') == 2 and "{{ .Prompt" not in text
    assert "FROM other" in re.search(r'(?s)TEMPLATE """(.*)"""', text)[1]
