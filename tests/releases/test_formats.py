"""Run folders as each release stored them. `expected.json` has what those releases answered and exported."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from parsp_mm import Example, Learner, Task

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
ASKED = Task("t", test=[Example("colours: the red", "warm"), Example("animals: a wolf", "wild")], metric="nll")


@pytest.fixture
def copies(tmp_path, no_figures):
    return shutil.copytree(HERE, tmp_path / "releases")


def base_of(name):
    """Runs of format 4 find their model again, since it moved with them."""
    return None if name.startswith("format-4") else HERE / "format-1/model"


def weights_digest(folder):
    tensors = load_file(folder / "model.safetensors")
    parts = (name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_answers_and_exports_as_it_did_and_learns_another_task(parsp, name, copies, tmp_path):
    run, expected = copies / name, EXPECTED[name]
    model = ["--model", base_of(name)] if base_of(name) else []
    assert parsp("audit", run, *model).status == 0
    assert parsp("compare", run, "--out", tmp_path / "comparison").status == 0
    learner, stored = Learner.load(run, model=base_of(name)), json.loads((run / "results.json").read_text())
    assert stored.items() <= learner.results.items()
    as_it_was = pytest.approx(expected["loss"], abs=0.03 if "bf16" in name else 1e-3)
    assert learner.evaluate(ASKED) == as_it_was
    if "box loss" in expected:
        boxes = Task("t", test=run.with_name("data") / "boxes.jsonl", metric="nll")
        assert learner.evaluate(boxes) == pytest.approx(expected["box loss"], abs=1e-3)
    if "weights" in expected:
        assert parsp("export", run, tmp_path / "export", *model).status == 0
        assert weights_digest(tmp_path / "export") == expected["weights"]
        assert parsp("export", run, tmp_path / "first", "--after", stored["tasks"][0], *model).status == 0

    learner.protect(Task("more", train=[Example("the ship", "big")]))
    scores = learner.learn(Task("new", train=[Example("red", "warm")], test=[Example("blue", "cold")]))
    assert "new" in scores and None not in scores.values()
    learner.save(run)
    assert parsp("audit", run, *model).status == 0
    again = Learner.load(run)
    assert [row[:-1] for row in again.results["matrix"][:-1]] == stored["matrix"]
    assert again.evaluate(ASKED) == pytest.approx(learner.evaluate(ASKED))
    again.undo()
    assert again.evaluate(ASKED) == as_it_was


def test_a_config_goes_on_with_its_old_run(parsp, copies):
    config, run = copies / "format-4/damped.yaml", copies / "format-4/damped"
    config.write_text(config.read_text() + "  - {name: sizes, train: data/sizes.jsonl}\n")
    assert parsp("run", config, "--out", run).status == 0
    assert (
        parsp("learn", run, "--name", "colours", "--more", "--train", run.with_name("data") / "sizes.jsonl").status == 0
    )
    assert json.loads((run / "results.json").read_text())["tasks"] == ["colours", "animals", "sizes", "colours (2)"]


def test_a_file_that_now_reads_otherwise_is_scored_on_the_rows_that_the_run_stored(copies):
    learner = Learner.load(copies / "format-4/first-reading")
    scores = learner.learn(Task("new", [Example("red", "warm")], lr=1e-12))
    assert scores["passages"] == pytest.approx(learner.results["matrix"][0][0], abs=1e-5)
