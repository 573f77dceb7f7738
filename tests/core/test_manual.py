"""The manual's examples run, and its reference is up to date."""

import json
import re
import runpy
import shlex
from pathlib import Path

from mkdocs.commands.build import build
from mkdocs.config import load_config

import tiny
import tiny_media
from parsp_mm import Learner, check_adapter, registry
from parsp_mm.eval.probe import plan_probe
from parsp_mm.store.audit import audit_run
from parsp_mm.studies.grid import plan_runs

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
    (vision,), (speech,), (probe,) = (blocks(f"{page}.md", "yaml") for page in ("vision", "speech", "probe"))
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


def test_the_first_pages_lead_from_a_chat_file_to_an_adapter_and_a_probe(
    parsp, model_folder, tmp_path, monkeypatch, no_figures
):
    monkeypatch.chdir(tmp_path)
    Path("support.jsonl").write_text(
        "".join(blocks("teach.md", "json")[0].replace("order", f"order {n}") for n in range(10))
    )
    Path("refunds.csv").write_text(blocks("data.md", "csv")[0])
    lines = (
        blocks("teach.md", "sh")[0] + blocks("life.md", "sh")[0].splitlines()[0] + "\n" + blocks("probe.md", "sh")[0]
    )
    for line in lines.splitlines():
        _, *arguments = shlex.split(line, comments=True)
        outcome = parsp(*arguments, *(["--set", f"model={model_folder}"] if arguments[0] == "run" else []))
        assert outcome.status == 0, outcome.err
    exec(blocks("serving.md", "python")[0], served := {})
    assert served["reply"].strip() == Learner.load("runs/mine", after="support").ask(
        "Where is my order?", max_new_tokens=32
    )
    exec(blocks("../README.md", "python")[0], {})
    exec(blocks("probe.md", "python")[0], probed := {})
    assert probed["task"] in ("support", "refunds")


def test_the_reference_is_that_of_the_code():
    pages = runpy.run_path(str(DOCS / "reference/generate.py"))["pages"]()
    assert {name: (DOCS / "reference" / name).read_text("utf-8") for name in pages} == pages, "run `make site`"


def test_the_site_builds_with_no_warning_and_the_readme_links_into_it(tmp_path):
    build(load_config(str(DOCS.with_name("mkdocs.yml")), site_dir=str(tmp_path), strict=True))
    for page, anchor in re.findall(r"\(docs/(\w+)\.md#?([\w-]*)\)", DOCS.with_name("README.md").read_text()):
        text = (tmp_path / page.removesuffix("index") / "index.html").read_text()
        assert not anchor or f'id="{anchor}"' in text
