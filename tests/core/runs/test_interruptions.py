import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from parsp_mm import scratch
from parsp_mm.store.folder import LOCK, RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")


def outcome_of(folder):
    run = RunFolder.open(folder)
    return run.results, [(task.fingerprint, task.losses, task.validation_losses) for task in run.record.tasks]


@pytest.mark.parametrize("method", ["parsp", "lora"])
def test_a_run_cut_off_at_any_write_ends_as_an_unbroken_one(parsp, config, tmp_path, monkeypatch, method):
    """The folder is copied before each file is put in place, which is all that a kill can leave behind.

    The moves within a commit are cut in test_undoing.py.
    """
    settings = ["training={epochs: 2, batch_size: 16}", f"method.name={method}", "tasks.1.validation=sizes.jsonl"]
    options = [word for setting in settings for word in ("--set", setting)]
    cuts, put_in_place = [], Path.replace

    def copy_first(partial, path):
        if path.parent.name not in ("figures", "tables", "staged") and partial.parent.name != "staged":
            cuts.append(shutil.copytree(tmp_path / "run", tmp_path / f"cut-{len(cuts)}"))
        return put_in_place(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(scratch.Scratch, "is_due", lambda _: True)
        patch.setattr(Path, "replace", copy_first)
        assert parsp("run", config, "--out", tmp_path / "run", *options).status == 0

    assert len(cuts) > 30
    monkeypatch.setattr("parsp_mm.studies.stream.write_run_report", lambda _: None)
    said = ""
    for cut in cuts[:: 1 if method == "parsp" else 3]:
        resumed = parsp("run", config, "--out", cut, *options)
        said += resumed.err
        assert resumed.status == 0, resumed.err
        assert outcome_of(cut) == outcome_of(tmp_path / "run")
        assert (cut / "results.json").read_text() == (tmp_path / "run/results.json").read_text()
    assert "resuming after step" in said
    assert "reusing saved predictions" in said


def test_a_killed_process_leaves_no_lock_and_resumes_to_the_same_weights(parsp, config, finished, tmp_path):
    run = tmp_path / "run"
    process = subprocess.Popen([sys.executable, "-m", "parsp_mm", "run", config, "--out", run])
    while not (run / "tasks/001").exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert parsp("run", config, "--out", run).status == 0
    assert outcome_of(run) == outcome_of(finished)


def test_a_second_writer_is_kept_out(parsp, config, run_copy):
    with FileLock(run_copy / LOCK):
        refused = [
            parsp("run", config, "--out", run_copy),
            parsp("learn", run_copy, "--name", "new", "--train", config.with_name("sizes.jsonl")),
        ]
    assert all(outcome.status == 2 and "another process is writing" in outcome.err for outcome in refused)


def test_a_full_disk_loses_no_finished_task(parsp, config, finished, run_copy, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    outcome = parsp("learn", run_copy, "--name", "new", "--train", config.with_name("sizes.jsonl"))
    assert outcome.status == 2
    assert "No space left" in outcome.err
    assert outcome_of(run_copy) == outcome_of(finished)


def test_damaged_work_is_computed_again(tmp_path):
    work = scratch.Scratch(tmp_path).within("task")
    assert work.cached_json("region", lambda: [1]) == work.cached_json("region", lambda: [2]) == [1]
    assert scratch.Scratch(tmp_path).within("other task").get("region") is None
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:20])
    assert work.cached_json("region", lambda: [3]) == [3]
