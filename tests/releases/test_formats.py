"""Run folders of every format and a program over the first public API. Neither may ever need a change."""

import json
import shutil
from pathlib import Path

import pytest

from parsp_mm import Example, Learner, Task

STORED = Path(__file__).with_name("format-1")
MODEL = STORED / "model"


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def run(request, tmp_path, no_figures):
    return shutil.copytree(STORED.with_name(request.param) / "run", tmp_path / "run")


def test_the_run_is_audited_compared_and_exported(parsp, run, tmp_path):
    assert parsp("audit", run, "--model", MODEL).status == 0
    assert parsp("compare", run, "--out", tmp_path / "comparison").status == 0
    assert parsp("export", run, tmp_path / "first", "--after", "colours", "--model", MODEL).status == 0


def test_the_run_opens_whole_and_goes_on(parsp, run, tmp_path):
    learner = Learner.load(run, model=MODEL)
    stored = json.loads((run / "results.json").read_text())
    assert stored.items() <= learner.results.items()
    rows = [json.loads(line) for line in (run / "predictions/002/animals.jsonl").read_text().splitlines()]
    task = Task("again", test=[Example(row["prompt"], row["answer"]) for row in rows], metric="nll")
    assert learner.evaluate(task) == pytest.approx(stored["matrix"][1][1], abs=1e-3)

    learner.protect(Task("more", train=[Example("the ship", "big")]))
    scores = learner.learn(Task("new", train=[Example("red", "warm")], test=[Example("blue", "cold")]))
    assert scores["new"] in (0, 100)
    assert isinstance(learner.ask("red"), str)
    learner.save(run)
    learner.export(tmp_path / "export")
    assert parsp("audit", run, "--model", MODEL).status == 0
