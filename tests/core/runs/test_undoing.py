"""Undoing, saving over a folder and teaching again: what is kept is whole, and of the rest nothing is left."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import tiny
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.store import audit as auditing
from parsp_mm.store import folder as folders
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")


def files_with(folder, text):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def copied_at_each_write(folder, monkeypatch, write):
    """All that a kill can leave behind."""
    cuts = []

    def copying(original):
        def act(file, *others, **options):
            if file.parent.name not in ("figures", "tables", "work") and file.exists():
                cuts.append(shutil.copytree(folder, folder.with_name(f"cut-{len(cuts)}")))
            return original(file, *others, **options)

        return act

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        write()
    return cuts


@pytest.fixture
def sizes(finished):
    return ["--train", finished.parent / "sizes.jsonl"]


def test_a_save_that_replaces_a_task_is_whole_or_not_at_all(run_copy, monkeypatch):
    (learner := Learner.load(run_copy)).undo()
    learner.learn(tiny.task("sizes"))
    with monkeypatch.context() as patch:
        patch.setattr(folders, "write_json", lambda *_: os.close(-1))
        with pytest.raises(ParspError, match=os.strerror(errno.EBADF)):
            learner.save(run_copy)
    assert RunFolder.open(run_copy).results["tasks"] == ["colours", "animals"] and not audit_run(run_copy).failures
    found = set()
    for cut in copied_at_each_write(run_copy, monkeypatch, lambda: learner.save(run_copy)):
        run = RunFolder.open(cut)
        assert run.damaged(predictions=True) == [] and json.loads((cut / "results.json").read_text()) == run.results
        found.add(run.results["tasks"][1])
    assert found == {"animals", "sizes"}


def test_a_first_save_that_was_killed_can_be_made_again(finished, tmp_path, monkeypatch):
    cuts = copied_at_each_write(tmp_path / "new", monkeypatch, lambda: Learner.load(finished).save(tmp_path / "new"))
    last = [cut for cut in cuts if not (cut / "run.json").exists()][-1]
    Learner.load(finished).save(last)
    assert audit_run(last).failures == [] and not (last / "staged").exists()


@pytest.mark.parametrize("is_listed", [True, False], ids=["now", "format 4"])
def test_nothing_is_left_of_an_undone_task_even_after_a_kill(parsp, run_copy, monkeypatch, is_listed):
    assert parsp("undo", run_copy, "--to", "colours").status == 0
    rows = run_copy.with_name("rows.jsonl")
    tiny.write_rows(rows, [Example(f"secret {number}", "big") for number in range(4)])
    assert parsp("undo", run_copy).status == 0
    assert parsp("learn", run_copy, "--name", "new", "--train", rows, "--test", rows).status == 0
    (run_copy / "tables/mine.csv").write_text("mine")
    if not is_listed:
        (run_copy / ".report.json").unlink()
    assert run_copy / "tables/samples.csv" in files_with(run_copy, "secret")
    cuts = copied_at_each_write(run_copy, monkeypatch, lambda: parsp("undo", run_copy))
    undone = [cut for cut in (*cuts, run_copy) if not RunFolder.open(cut).record.tasks]
    assert 3 < len(undone) < len(cuts)
    for cut in undone:
        assert files_with(cut, "secret") == [] and not (cut / "tasks").exists() and (cut / "tables/mine.csv").exists()


def test_settings_go_with_the_task_that_brought_them(parsp, run_copy, sizes):
    before = RunFolder.open(run_copy).record.setup.chosen
    keys = ["--set", "method.lr=1e-5", "--set", "max_tokens=96", "--set", "training.batch_size=16"]
    assert parsp("learn", run_copy, "--name", "slow", *sizes, *keys).status == parsp("undo", run_copy).status == 0
    assert RunFolder.open(run_copy).record.setup.chosen == before


def test_in_python_they_do_too_and_later_ones_stay(model_folder):
    learner = Learner.from_pretrained(model_folder, method={"lr": 1e-2}, training={"epochs": 1, "batch_size": 8})
    learner.configure(method={"lr": 1e-5})
    learner.learn(tiny.task("colours"))
    learner.configure(training={"epochs": 2})
    learner.undo()
    learner.learn(tiny.task("colours"))
    (task,) = learner._course.record.tasks
    assert (task.lr, len(task.losses)) == (1e-2, 4)


def test_a_config_that_brought_a_setting_brings_it_again(parsp, config, tmp_path):
    run = ["run", config, "--out", tmp_path / "run", "--set", "training.epochs=1"]
    assert parsp(*run, "--set", "tasks.animals.lr=1e38").status == 2
    for _ in range(2):
        assert parsp(*run, "--set", "training.batch_size=16").status == 0
        assert len(RunFolder.open(tmp_path / "run").record.tasks[1].losses) == 2
        assert parsp("undo", tmp_path / "run").status == 0


def test_a_memory_is_rebuilt_with_each_steps_own_settings(parsp, model_folder, tmp_path):
    run, rows = tmp_path / "run", tmp_path / "long.jsonl"
    tiny.write_rows(rows, [Example("the red " * 60 + word, "warm") for word in tiny.FILLERS])
    Learner.from_pretrained(model_folder, training={"epochs": 1, "undo_depth": 0}).save(run)
    assert parsp("protect", run, "--name", "anchor", "--train", rows).status == 0
    assert parsp("learn", run, "--name", "first", "--train", rows).status == 0
    for name, key in (("second", "max_tokens=96"), ("third", "method.memory_rows=2")):
        record = RunFolder.open(run).record
        assert parsp("learn", run, "--name", name, "--train", rows, "--set", key).status == 0
    assert "Rebuilding" in parsp("undo", run).err
    assert RunFolder.open(run).record.files[record.memory] == record.files[record.memory]
    assert parsp("undo", run).status == 0 and audit_run(run).failures == []


def test_undo_takes_back_an_anchor_alone(parsp, finished, run_copy, sizes):
    assert parsp("protect", run_copy, "--name", "later", *sizes, "--test", sizes[1]).status == 0
    assert "Taken back: later\n" in parsp("undo", run_copy).err
    run, before = RunFolder.open(run_copy), RunFolder.open(finished)
    assert (run.results, run.record.memory) == (before.results, before.record.memory)
    assert run.record.files.items() <= before.record.files.items() and not list(run_copy.rglob("later*"))


def test_a_run_that_is_back_at_its_base_is_not_unfinished(parsp, run_copy, sizes, tmp_path):
    assert parsp("export", run_copy, tmp_path / "base", "--after", "base").status == 0
    assert parsp("undo", run_copy, "--to", "base").status == parsp("audit", run_copy).status == 0
    assert parsp("learn", run_copy, "--name", "sizes", *sizes).status == 0
    assert list(RunFolder.open(run_copy).results["anchors"]) == ["general"]


def test_readers_keep_the_run_that_they_opened(parsp, finished, run_copy, tmp_path, monkeypatch):
    learner, load_base = Learner.load(run_copy), auditing.load_base

    def undoing_first(*arguments):
        assert parsp("undo", run_copy, "--to", "base").status == 0
        return load_base(*arguments)

    monkeypatch.setattr(auditing, "load_base", undoing_first)
    audit = audit_run(run_copy)
    assert (audit.failures, len(audit.table.rows)) == ([], 2) and not (run_copy / "tasks").exists()
    learner.export(tmp_path / "adapter", lora=True)
    learner.learn(tiny.task("sizes"))
    learner.save(tmp_path / "kept")
    assert Learner.load(tmp_path / "kept").results["tasks"] == ["colours", "animals", "sizes"]


def test_a_reader_that_could_not_hold_a_file_does_not_call_it_damaged(parsp, run_copy):
    run = RunFolder.open(run_copy)
    assert parsp("undo", run_copy).status == 0
    assert run.damaged(predictions=True) == []
    with pytest.raises(ParspError, match="has changed since it was opened"):
        run.tensors("tasks/002/update.safetensors")


def test_a_stream_is_not_taught_again_from_a_file_that_has_changed(parsp, model_folder, tmp_path):
    learner, monthly = Learner.from_pretrained(model_folder, training={"epochs": 1}), tmp_path / "monthly.jsonl"
    for name in ("colours", "animals"):
        tiny.write_rows(monthly, tiny.examples(name, 8))
        learner.learn(Task(name, monthly))
    learner.save(tmp_path / "run")
    again = ["run", tmp_path / "run", "--out", tmp_path / "new"]
    assert "monthly.jsonl has changed since 'colours'" in parsp(*again).err and not (tmp_path / "new").exists()
    tiny.write_rows(tmp_path / "old.jsonl", tiny.examples("colours", 8))
    assert parsp(*again, "--set", f"tasks.colours.train={tmp_path / 'old.jsonl'}").status == 0


@pytest.mark.parametrize("key", ["max_train_rows=4", "classes=[big]"])
def test_more_rows_are_all_trained(parsp, run_copy, sizes, key):
    assert parsp("learn", run_copy, "--name", "few", *sizes, "--set", key, "--set", "epochs=1").status == 0
    assert parsp("learn", run_copy, "--name", "few", "--more", *sizes).status == 0
    few, more = RunFolder.open(run_copy).record.tasks[-2:]
    assert few.train_rows < more.train_rows == 32


def test_a_key_that_tasks_gained_later_changes_nothing(parsp, finished, run_copy, sizes):
    stored = json.loads((run_copy / "run.json").read_text())
    for task in stored["tasks"]:
        del task["settings"]["cut"]
    (run_copy / "run.json").write_text(json.dumps(stored))
    assert "already finished" in parsp("run", finished.parent / "config.yaml", "--out", run_copy).err
    assert parsp("learn", run_copy, "--name", "colours", "--more", *sizes, "--set", "epochs=1").status == 0
