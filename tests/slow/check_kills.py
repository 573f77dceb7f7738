"""Kill real runs at random moments. Too slow for CI: `make release-check` runs it."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from parsp_mm.store.folder import RunFolder, holds_run

KILLS = 50
# It imports once and forks for each run, so that the kills fall on the work and not on the imports.
FORKING = """
import os, sys
import matplotlib.figure
from transformers import LlamaForCausalLM
import parsp_mm.adapters, parsp_mm.studies.grid, parsp_mm.report.terminal
from parsp_mm.cli import commands as cli
from parsp_mm import scratch

matplotlib.figure.Figure.savefig = lambda *_, **__: None
scratch.SECONDS_BETWEEN_SAVES = 0.05
for folder in sys.stdin:
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.argv = ["parsp", "run", sys.argv[1], "--out", folder.strip()]
        try:
            cli.main()
        except SystemExit as stopped:
            os._exit(stopped.code or 0)
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def outcome_of(folder):
    run = RunFolder.open(folder)
    assert all(map(run.is_intact, run.record.files))
    return [(task.fingerprint, task.losses) for task in run.record.tasks], run.results


def wait_for_a_write(folder, name, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if any(folder.glob(f"{name}.partial")):
            return True
    return False


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_kill_loses_a_finished_task(config, tmp_path):
    generator, kills, in_commits, number = random.Random(0), 0, 0, 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", FORKING, config], text=True, **pipes) as server:

        def start(folder):
            print(folder, file=server.stdin, flush=True)
            return int(server.stdout.readline())

        start(tmp_path / "whole")
        started = time.monotonic()
        assert int(server.stdout.readline()) == 0
        seconds, expected, finished = time.monotonic() - started, outcome_of(tmp_path / "whole"), []
        while True:
            child, aims = start(folder := tmp_path / f"run-{number}"), generator.random() < 0.4
            if kills < KILLS:
                name = generator.choice(["run.json", "staged/*", "results.json"]) if aims else "nothing"
                hit = wait_for_a_write(folder, name, seconds * (1 if aims else generator.uniform(0.1, 0.8)))
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            status = int(server.stdout.readline())
            if status == 0:
                assert outcome_of(folder) == expected
                if kills >= KILLS:
                    break
                number, finished = number + 1, []
                continue
            assert status == -signal.SIGKILL
            kills, in_commits = kills + 1, in_commits + hit
            now = outcome_of(folder)[0] if holds_run(folder) else []
            assert now[: len(finished)] == finished and now == expected[0][: len(now)]
            finished = now
    print(f"\n{kills} kills, {in_commits} of them as a commit wrote its files, in {number + 1} runs")
    assert in_commits >= 5
