"""The three folders depend on the core and never on each other; the core reaches them only through the registry."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from importlinter.cli import lint_imports

import parsp_mm

ROOT = Path(__file__).parents[2]
LEAVES = ("adapters", "modalities", "eval")


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["parsp_mm", *LEAVES])
def test_nothing_imports_a_leaf(folder):
    names = list(imports(folder))
    assert names
    assert [name for name in names if re.match(rf"(parsp_mm\.|\.\.+)?({'|'.join(LEAVES)})\b", name)] == []


def test_imports_run_one_way(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert lint_imports(no_cache=True) == 0


def test_the_core_names_no_family_or_data_set():
    names = re.compile(
        r"llama|llava|smolvlm|whisper|coco|vqav2|qwen|gemma|mistral|gpt|phi3|mmlu|parquet|cl.benchmark", re.IGNORECASE
    )
    assert [file.name for file in (ROOT / "parsp_mm").rglob("*.py") if names.search(file.read_text())] == []


def test_every_public_name_exists():
    assert all(getattr(parsp_mm, name) for name in parsp_mm.__all__)


def test_reading_data_does_not_import_torch(config):
    script = "import sys; from parsp_mm.cli.commands import app; app(sys.argv[1:], standalone_mode=False); sys.exit('torch' in sys.modules)"  # noqa: E501
    done = subprocess.run([sys.executable, "-c", script, "data", config.with_name("sizes.jsonl")], capture_output=True)
    assert (done.returncode, done.stdout.count(b"\n")) == (0, 32)


def test_the_learner_runs_without_the_packages_at_the_edges(model_folder, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["datasets", "pydantic", "chardet", "matplotlib", "pyarrow", "soundfile", "PIL"]))
from parsp_mm import Example, Learner, Task
learner = Learner.from_pretrained({str(model_folder)!r})
learner.learn(Task("t", [Example("red", "warm")], [Example("blue", "cold")]))
learner.save({str(tmp_path)!r})
print(Learner.load({str(tmp_path)!r}).results["tasks"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['t']\n", done.stderr
