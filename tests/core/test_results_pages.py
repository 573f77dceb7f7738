"""The manual's tables are those of the stored results."""

import json
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from parsp_mm.studies.grid import plan_runs

ROOT = Path(__file__).parents[2]


@pytest.fixture
def manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return import_module("benchmarks.manual")


def run(contender="parsp", **changes):
    usual = {"stream": "hwu64", "model": "M", "split": "test", "tasks": 8, "seed": 0, "settings": [], "commit": "abc"}
    return usual | {"contender": contender} | changes


def store(folder, **files):
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    return folder


def test_the_pages_have_the_stored_results(manual):
    for page, text in manual.pages().items():
        assert page.read_text("utf-8") == text, "run `python -m benchmarks.manual`"


def test_a_run_stands_beside_its_baselines_and_an_ablation_beside_its_default(manual, tmp_path):
    panel = [
        run("discriminant", fp=75.0),
        run(ap=91.04, fp=80.0, drift=0.05, anchors={"vqa": [60.0, 58.5]}),
        run(seed=1, ap=93.0, fp=84.0, drift=0.07),
        run(split="validation", tasks=16, ap=99.0, fp=99.0),
        run(settings=["method.margin=0"], fp=77.5),
        run(settings=["method.margin=0"], seed=2, fp=70.0),
    ]
    earlier = {"earlier-baselines": [run("discriminant", fp=1.0, commit="old")]}
    found = manual.blocks(store(tmp_path, panel=panel, **earlier))
    assert found["defaults"].splitlines()[2:] == [
        "| hwu64 | M | test | 8 | parsp | 0 | 91.0 | 80.0 | 0.05 | vqa 60.0→58.5 | abc |",
        "| | | | | parsp | 1 | 93.0 | 84.0 | 0.07 | | abc |",
        "| | | | | Discriminant | 0 | | 75.0 | | | abc |",
        "| | | validation | 16 | parsp | 0 | 99.0 | 99.0 | | | abc |",
    ]
    assert found["ablations"].splitlines()[2:] == [
        "| hwu64 | M | test | 8 | `method.margin=0` | -2.5 | 0 | 77.5 | abc |",
        "| | | | | `method.margin=0` | | 2 | 70.0 | abc |",
    ]
    assert found["headline"].splitlines()[2:] == ["| Intents (HWU64) | M | 8 | test | 2 | 92.0 | 82.0 | 0.06 | 75.0 |"]


def test_a_merge_is_shown_with_its_further_figures_and_its_command(manual, tmp_path):
    usual = {"stream": "hwu64", "tasks": 12, "runs": 4, "command": "merge them", "commit": "abc"}
    rows = [usual | {"contender": "merged", "fp": 80.0, "kept": [80.0], "conflicts": ["a and b"], "cpu_seconds": 9}]
    lines = manual.blocks(store(tmp_path, merging=rows))["merging"].splitlines()
    assert lines[2] == "| hwu64 | 12 | 4 | merged | 80.0 | abc | conflicts: 1 |"
    assert "merge them" in lines


def test_a_result_that_no_page_shows_is_refused(manual, tmp_path):
    store(tmp_path, benchmarks=[{"section": "nowhere", "rows": [{"seconds": 1}]}])
    with pytest.raises(ValueError, match="nowhere"):
        manual.pages(tmp_path)


def test_the_commands_of_the_results_name_configs_and_keys_that_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("PARSP_DATA", str(tmp_path))
    lines = (ROOT / "docs/results.md").read_text("utf-8").splitlines()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("parsp run ")]
    assert commands
    for name, *words in commands:
        assert plan_runs(name, [words[at + 1] for at, word in enumerate(words) if word == "--set"])
