import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import tiny
from parsp_mm.cli import commands as cli

# Tiny models gain nothing from more, and sums then round alike in the processes that tests start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

CONFIG = """\
model: {model}
method: {method}
training: {{epochs: 6}}
anchors:
  - {{name: general, train: sizes.jsonl, test: sizes-test.jsonl, metric: nll}}
tasks:
  - {{name: colours, train: colours.jsonl, test: colours-test.jsonl}}
  - {{name: animals, train: animals.jsonl, test: animals-test.jsonl}}
"""


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["PARSP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def call_parsp(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["parsp", *map(str, arguments)])
        cli.main()
    return stopped.value.code or 0


@pytest.fixture
def parsp(capsys):
    """The command line, in this process."""

    def call(*arguments):
        capsys.readouterr()
        status = call_parsp(*arguments)
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than a tiny run does."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def page():
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    # Imported late, so that the GPU tests run on an image without it.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser).new_page()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


def write_project(folder, model_folder, method=tiny.METHOD):
    folder.mkdir(exist_ok=True)
    for name in tiny.WORDS:
        tiny.write_rows(folder / f"{name}.jsonl", tiny.examples(name, 32))
        tiny.write_rows(folder / f"{name}-test.jsonl", tiny.examples(name, 12, seed=1))
    (folder / "config.yaml").write_text(CONFIG.format(model=model_folder, method=json.dumps(method)))
    return folder / "config.yaml"


@pytest.fixture
def config(tmp_path, model_folder):
    return write_project(tmp_path / "project", model_folder)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, model_folder):
    """A finished run of `config`, to be read only."""
    folder = tmp_path_factory.mktemp("finished")
    assert call_parsp("run", write_project(folder, model_folder), "--out", folder / "run") == 0
    return folder / "run"


@pytest.fixture(scope="session")
def finished_hard(tmp_path_factory, model_folder):
    """The same under the hard projection."""
    folder = tmp_path_factory.mktemp("finished")
    assert call_parsp("run", write_project(folder, model_folder, tiny.HARD), "--out", folder / "run") == 0
    return folder / "run"


@pytest.fixture
def run_copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def real_data():
    if not os.environ.get("PARSP_DATA"):
        pytest.skip("PARSP_DATA does not name a folder of real data")
    return Path(os.environ["PARSP_DATA"])


@pytest.fixture(scope="session")
def classifiers(tmp_path_factory):
    import tiny_classifiers

    folder = tmp_path_factory.mktemp("classifiers")
    return {family: tiny_classifiers.save(folder / family, family) for family in tiny_classifiers.ARCHITECTURES}
