"""Install what is committed into new environments, and run the demos elsewhere. Over half an hour on two cores."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PARSP_DATA", "PYTHONPATH", "OMP_NUM_THREADS")
}


def call(*command, folder):
    subprocess.run(list(map(str, command)), cwd=folder, env=ENVIRONMENT, check=True)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp(request.param), f"git+{ROOT.as_uri()}"
    call(sys.executable, "-m", "venv", "venv", folder=folder)
    if request.param == "wheel":
        call("venv/bin/pip", "wheel", "--quiet", "--no-deps", source, folder=folder)
        (source,) = folder.glob("*.whl")
    call("venv/bin/pip", "install", "--quiet", source, folder=folder)
    return folder


def test_help_is_quick(installed):
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([installed / "venv/bin/parsp", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(f"\nparsp --help: {min(seconds):.2f} s")
    assert min(seconds) < 0.5


def test_init_writes_a_config_that_passes_a_dry_run(installed):
    (installed / "rows.csv").write_text("prompt,answer\n" + "".join(f"row {n},{n % 2}\n" for n in range(10)))
    call("venv/bin/parsp", "init", "rows.csv", folder=installed)
    call("venv/bin/parsp", "run", "config.yaml", "--dry-run", folder=installed)
    assert "rows.csv#0-80%" in (installed / "config.yaml").read_text()


@pytest.mark.parametrize("demo", ["demo", "demo-vision", "demo-speech"])
def test_a_demo_runs_and_passes_its_audit(installed, demo):
    started = time.perf_counter()
    call("venv/bin/parsp", "run", demo, "--out", demo, folder=installed)
    print(f"\n{demo}: {time.perf_counter() - started:.0f} s")
    call("venv/bin/parsp", "audit", demo, folder=installed)
    assert json.loads((installed / demo / "results.json").read_text())["fp"] > 50
