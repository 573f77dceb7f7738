"""A new family arrives by decorator, by file or by entry point, with no change to the project."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from parsp_mm import Learner, ParspError, check_adapter, registry

GUIDE = Path(__file__).parents[2] / "docs" / "backbones.md"
PLUGIN = Path(__file__).with_name("plugin")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry.adapters, "_entries", registry.adapters.entries())
    monkeypatch.setattr(registry.adapters, "failures", {})


@pytest.fixture
def guide_adapter(config):
    path = config.with_name("my_adapter.py")
    path.write_text(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[0])
    return path


def test_the_guide_leads_from_a_failing_check_to_a_passing_one(parsp, guide_adapter, tmp_path):
    model = tiny.save(tmp_path / "model", "starcoder2")
    failed = parsp("check", model)
    assert failed.status == 1
    assert " ".join(failed.out.split()) in " ".join(GUIDE.read_text().split())

    passed = parsp("check", model, "--adapter", f"{guide_adapter}:Starcoder2")
    assert passed.status == 0
    assert passed.out in GUIDE.read_text()


def test_the_decorator_makes_auto_find_a_family(guide_adapter):
    exec(guide_adapter.read_text(), {})
    assert len(check_adapter(tiny.model("starcoder2"), tiny.tokenizer())) == 8


def test_a_stored_run_runs_its_adapter_file_only_with_consent(parsp, config, guide_adapter, tmp_path, no_figures):
    model, run = tiny.save(tmp_path / "model", "starcoder2"), tmp_path / "run"
    settings = ["--set", f"model={model}", "--set", "adapter=my_adapter.py:Starcoder2", "--set", "training.epochs=1"]
    assert parsp("run", config, "--out", run, *settings).status == 0

    witness = tmp_path / "ran"
    guide_adapter.write_text(f"open({str(witness)!r}, 'w').close()\n{guide_adapter.read_text()}")
    for command in (["audit", run], ["ask", run, "hello"], ["export", run, tmp_path / "out"]):
        refused = parsp(*command)
        assert refused.status == 2
        assert "--trust-code" in refused.err
    assert parsp("compare", run, "--out", tmp_path / "comparison").status == 0
    assert not witness.exists()
    assert parsp("audit", run, "--trust-code").status == 0
    assert witness.exists()


def test_faults_in_an_adapter_file_are_named(tmp_path, model_folder):
    (tmp_path / "bad.py").write_text("import no_such_module")
    (tmp_path / "good.py").write_text("class Plain: ...")
    faults = {
        "gone.py:A": "no such file",
        "bad.py:A": "failed to import: ModuleNotFoundError",
        "good.py:plain": "Did you mean 'Plain'",
        "good.py:Plain": "not a subclass of Adapter",
    }
    for reference, fault in faults.items():
        with pytest.raises(ParspError, match=fault):
            Learner.from_pretrained(model_folder, adapter=str(tmp_path / reference))


def test_an_installed_package_adds_a_family_and_a_broken_one_breaks_nothing(
    parsp, config, tmp_path, monkeypatch, no_figures
):
    assert len((PLUGIN / "parsp_persimmon.py").read_text().splitlines()) <= 40
    source = shutil.copytree(PLUGIN, tmp_path / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "-t", tmp_path / "site", source], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(registry.adapters, "_discovered", False)

    listed = parsp("adapters")
    assert listed.status == 0
    assert re.search(r"persimmon +parsp_persimmon.Persimmon", listed.out)
    assert re.search(r"broken +failed to import +ModuleNotFoundError", listed.out)
    assert "llama" in listed.out

    model = tiny.save(tmp_path / "model", "persimmon")
    assert parsp("check", model).status == 0
    assert "failed to import" in parsp("check", model, "--adapter", "broken").err
    assert parsp("run", config, "--out", tmp_path / "run", "--set", f"model={model}").status == 0
    assert parsp("audit", tmp_path / "run").status == 0
