"""The manual's examples run, and its reference names every key."""

import json
import re
from dataclasses import fields
from pathlib import Path

import tiny
import tiny_media
from parsp_mm import Task, check_adapter, registry
from parsp_mm.eval.probe import Probe, plan_probe
from parsp_mm.store.audit import audit_run
from parsp_mm.studies.config import Config, Join
from parsp_mm.studies.grid import Grid, plan_runs
from parsp_mm.training.loop import Training

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_python_examples_run(model_folder, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    for one in (registry.methods, registry.metrics, registry.formats, registry.sections):
        monkeypatch.setattr(one, "_entries", one.entries())
    for name in ("tickets.csv", "tickets-test.csv", "orders.csv"):
        Path(name).write_text(blocks("data.md", "csv")[0])
    Path("arrows.txt").write_text("red -> warm\nblue -> cold\n")
    code = "\n".join(blocks("python.md", "python")).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder))
    exec(code, found := {"__name__": "__main__"})
    assert found["learner"].results["tasks"] == ["tickets"]
    assert "Answer lengths" in Path("runs/other/report.html").read_text()
    assert Path("support-model/model.safetensors").exists()


def test_the_script_for_trl_runs(model_folder, tmp_path, monkeypatch, capsys, no_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARSP_DATA", str(tmp_path))
    pairs = [[word, f"is_{word}"] for name in ("colours", "animals") for word in tiny.WORDS[name]]
    Path("text/clinc150").mkdir(parents=True)
    Path("text/clinc150/data_full.json").write_text(json.dumps({"train": pairs, "test": pairs}))
    exec(
        blocks("trainers.md", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder)),
        found := {},
    )
    scores = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines() if line.startswith("intents-")]
    assert scores == found["learner"].results["matrix"][-1]
    assert audit_run("runs/intents").failures == []


def test_the_config_examples_are_valid(tmp_path):
    stream, grid = blocks("config.md", "yaml")
    hub_task = "".join(f"  {line}\n" for line in blocks("data.md", "yaml")[0].splitlines())
    (tmp_path / "config.yaml").write_text(f"{stream}{hub_task}  - {{name: orders, train: orders.csv}}\n{grid}")
    assert len(plan_runs(str(tmp_path / "config.yaml"))) == 3 * 2 * 2 * 3


def test_the_vision_and_speech_examples_are_valid(tmp_path, monkeypatch):
    (vision,), (speech, probe) = blocks("vision.md", "yaml"), blocks("speech.md", "yaml")
    for name, text in (
        ("vision", vision),
        ("speech", speech),
        ("probe", probe),
        ("birds", *blocks("classifiers.md", "yaml")),
    ):
        (tmp_path / name).write_text(text)
    assert [len(plan_runs(str(tmp_path / name))) for name in ("vision", "speech", "birds")] == [4, 1, 1]
    assert plan_probe(str(tmp_path / "probe"), ())[1].layers == (14, 27)
    monkeypatch.setattr(registry.adapters, "_entries", registry.adapters.entries())
    exec(blocks("backbones.md", "python")[1], {"__name__": "__main__"})
    assert len(check_adapter(tiny_media.model("smolvlm"), tiny_media.processor("smolvlm"), adapter="smolvlm-fine")) == 9


def test_the_reference_names_every_key():
    reference = "".join((DOCS / f"{page}.md").read_text() for page in ("config", "speech", "classifiers"))
    keys = {
        key.name
        for kind in (Config, Task, Training, Grid, Join, Probe, *registry.methods.entries().values())
        for key in fields(kind)
        if key.repr
    }
    assert [key for key in keys if not re.search(rf"`{key}`|\b{key}:", reference)] == []
