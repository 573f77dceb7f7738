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
    "grid.methods=[{label: parsp, projection: hard, sparsity: 0.3, rank: 12, lr: 2e-2}, {label: damped}, lora, full]",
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
SHARDED = """
import os, signal, sys
import matplotlib.figure
from parsp_mm import ranks
from parsp_mm.cli import commands as cli
from parsp_mm.model import own_text
from parsp_mm.model.tracing import Trace
from parsp_mm.protection import drift
from parsp_mm.training.session import Session

own_text.REQUEST_TOKENS = own_text.ANSWER_TOKENS = drift.ANSWER_TOKENS = 3
matplotlib.figure.Figure.savefig = lambda *_, **__: None
finish, record = Session.finish, Trace.record

def traced(self, *arguments):
    record(self, *arguments)
    if sys._getframe(1).f_code.co_name == "answer_inputs":
        os.write(1, f"traces {len(self.inputs)}\\n".encode())

def watched(self):
    frozen = [one for one in self.backbone.model.parameters() if not one.requires_grad]
    own = sum(getattr(one, "_local_tensor", one).numel() for one in frozen)
    os.write(1, f"holds {own}\\n".encode())
    if ranks.index() == 1 and self.course.stage == 1 and self.course.method.lr == 5e-3:
        os.kill(os.getpid(), signal.SIGKILL)
    finish(self)

Session.finish, Trace.record = watched, traced
cli.main()
"""


def launch(way, code, folder, *arguments):
    (script := folder / "launched.py").write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "accelerate.commands.launch", way, "--num_processes", "2", *address, script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300, env=environment)


def distance(one, two, base):
    """Between two runs' weights, as a share of how far the first has moved."""
    first, second = (tiny.weights(Learner.load(run.path).model) for run in (one, two))
    moved, apart = (torch.cat([(first[key] - other[key]).flatten() for key in base]).norm() for other in (base, second))
    return apart / moved


def test_two_sharded_processes_give_what_one_gives_and_a_dead_rank_loses_no_task(parsp, config, tmp_path):
    base = tiny.weights(tiny.model(num_hidden_layers=10))
    methods = "[{label: hard, projection: hard, sparsity: 0.3, rank: 12, lr: 1e-2}, "
    methods += "{label: damped, layer_share: 0.5}, {label: killed, projection: hard, rank: 4, lr: 5e-3}]"
    settings = [f"model={tiny.save(tmp_path / 'deep', num_hidden_layers=10)}", f"grid.methods={methods}", SETTINGS[1]]
    settings += ["training={epochs: 2, batch_size: 8, gradient_accumulation: 3}", "scoring=minimal"]
    options = [word for setting in (*settings, "zero_shot=false") for word in ("--set", setting)]
    done = launch("--use_fsdp", SHARDED, tmp_path, "run", config, "--out", tmp_path / "two", *options)
    assert "SIGKILL" in done.stderr, done.stderr
    held = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("holds")]
    assert len(held) >= 10 and max(held) <= 0.6 * sum(one.numel() for one in base.values())
    # Of the ten matrices that a task of labels may train, and with the two for facts of the twelve that are remembered.
    assert {line for line in done.stdout.splitlines() if line.startswith("traces")} == {"traces 5", "traces 6"}
    assert [task.name for task in RunFolder.open(tmp_path / "two/killed-seed0").record.tasks] == ["colours"]
    for count in ("two", "one"):
        assert parsp("run", config, "--out", tmp_path / count, *options).status == 0
    for name in ("hard-seed0", "damped-seed0", "killed-seed0"):
        one, two = (RunFolder.open(tmp_path / count / name) for count in ("one", "two"))
        assert [task.region for task in two.record.tasks] == [task.region for task in one.record.tasks]
        assert distance(one, two, base) < 0.01


def test_two_processes_give_what_one_gives_and_one_finishes_after_a_rank_dies(parsp, config, tmp_path):
    """The second rank is killed in the last run of the grid, in the middle of its second task."""
    done = launch("--multi_gpu", LAUNCHED, tmp_path, "run", config, "--out", tmp_path / "two", *OPTIONS)
    assert done.returncode != 0 and "SIGKILL" in done.stderr, done.stderr
    assert done.stderr.count("Run 4 of 4") == 1, done.stderr
    assert [task.name for task in RunFolder.open(tmp_path / "two/full-seed0").record.tasks] == ["colours"]

    resumed = parsp("run", config, "--out", tmp_path / "two", *OPTIONS)
    assert (resumed.err.count("already finished"), "resuming after step 1" in resumed.err) == (3, True)
    assert parsp("run", config, "--out", tmp_path / "one", *OPTIONS).status == 0
    base = tiny.weights(tiny.model())
    for name in ("parsp-seed0", "damped-seed0", "lora-seed0", "full-seed0"):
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
        assert distance(one, two, base) < 0.01


def test_deepspeed_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ParspError, match="DeepSpeed is not supported"):
        tiny.learner()
