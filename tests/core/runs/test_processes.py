"""Two CPU processes against one."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import tiny
from parsp_mm import Learner, ParspError
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")

# 32 rows in steps of 31 leave a step of one row, so one rank has none.
SETTINGS = [
    "training={epochs: 2, batch_size: 1, gradient_accumulation: 31}",
    "tasks.1.validation=sizes.jsonl",
    "grid.methods=[{label: parsp, sparsity: 0.3, rank: 12, lr: 2e-2}, lora, full]",
]
OPTIONS = [word for setting in SETTINGS for word in ("--set", setting)]
LAUNCHED = """
import os, signal, sys
import matplotlib.figure
from parsp_mm import ranks
from parsp_mm.cli import commands as cli
from parsp_mm.model import batches
from parsp_mm.scratch import Scratch
from parsp_mm.training.loop import TaskTrainer

matplotlib.figure.Figure.savefig = lambda *_, **__: None
batches.ROWS_PER_PASS = 5
Scratch.is_due = lambda _: True
validate = TaskTrainer._validate

def dying(self, rows):
    if ranks.index() == 1 and self.update.region is None and len(self.update.deltas()) > 21:
        os.kill(os.getpid(), signal.SIGKILL)
    return validate(self, rows)

TaskTrainer._validate = dying
cli.main()
"""


def test_two_processes_give_what_one_gives_and_one_finishes_after_a_rank_dies(parsp, config, tmp_path):
    """The second rank is killed in the last run of the grid, in the middle of its second task."""
    (script := tmp_path / "launched.py").write_text(LAUNCHED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free.getsockname()[1])]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", *address]
    command = [*launcher, script, "run", config, "--out", tmp_path / "two", *OPTIONS]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode != 0 and "SIGKILL" in done.stderr, done.stderr
    assert done.stderr.count("Run 3 of 3") == 1, done.stderr
    assert [task.name for task in RunFolder.open(tmp_path / "two/full-seed0").record.tasks] == ["colours"]

    resumed = parsp("run", config, "--out", tmp_path / "two", *OPTIONS)
    assert (resumed.err.count("already finished"), "resuming after step 1" in resumed.err) == (2, True)
    assert parsp("run", config, "--out", tmp_path / "one", *OPTIONS).status == 0
    base = tiny.weights(tiny.model())
    for name in ("parsp-seed0", "lora-seed0", "full-seed0"):
        one, two = (RunFolder.open(tmp_path / count / name) for count in ("one", "two"))
        assert parsp("audit", two.path).status == 0
        assert [task.region for task in two.record.tasks] == [task.region for task in one.record.tasks]
        for alone, shared in zip(one.record.tasks, two.record.tasks, strict=True):
            assert shared.losses + shared.validation_losses == pytest.approx(
                alone.losses + alone.validation_losses, abs=1e-3
            )
            assert shared.coverage == pytest.approx(alone.coverage, abs=1e-3)
        assert two.results["anchors"]["general"] == pytest.approx(one.results["anchors"]["general"], abs=1e-3)
        assert two.predictions(0, "colours") == one.predictions(0, "colours")
        first, second = (tiny.weights(Learner.load(run.path).model) for run in (one, two))
        moved, apart = (
            torch.cat([(first[key] - other[key]).flatten() for key in base]).norm() for other in (base, second)
        )
        assert apart < 0.01 * moved


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharded_weights_are_refused_by_name(name, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(ParspError, match=f"{name} is not supported"):
        tiny.learner()
