import random

import pytest

import tiny
from parsp_mm import Learner, ParspError, Task
from parsp_mm.data.boundaries import boundaries
from parsp_mm.report.findings import unmeasured_notes
from parsp_mm.store.folder import RunFolder


def stream(*sizes):
    shuffled = (
        random.Random(0).sample(tiny.examples(name, size), size) for name, size in zip(tiny.WORDS, sizes, strict=False)
    )
    return [row for rows in shuffled for row in rows]


def test_the_changes_are_found_and_one_task_stays_whole():
    assert boundaries(stream(60, 100, 44)) == [60, 160, 204]
    assert boundaries(stream(200)) == [200]
    assert boundaries(stream(5)) == [5]


def test_one_file_is_learned_as_its_tasks_and_the_run_resumes(parsp, config, tmp_path, no_figures):
    tiny.write_rows(config.parent / "colours.jsonl", stream(40, 48))
    keys = ["--set", "tasks.0.find_boundaries=true", "--set", "training.epochs=1"]
    first = parsp("run", config, "--out", tmp_path / "run", *keys)
    assert first.status == 0
    for summary in (first.out, (tmp_path / "run" / "report.html").read_text()):
        assert "No test rows: colours (1)." in summary and "AP, FP and Forget are of the other tasks." in summary
    tasks = RunFolder.open(tmp_path / "run").record.tasks
    found = [(task.name, task.train_rows, "test" in task.digests) for task in tasks]
    assert found == [("colours (1)", 40, False), ("colours", 48, True), ("animals", 32, True)]
    assert "already finished" in parsp("run", config, "--out", tmp_path / "run", *keys).err


def test_a_forget_of_zero_is_not_passed_off_as_measured(finished):
    record = RunFolder.open(finished).record
    assert unmeasured_notes(record) == []
    del record.tasks[0].digests["test"]
    assert "Not measured: answers to new rows, and what later tasks took away." in unmeasured_notes(record)[0]


def test_a_drift_budget_cuts_an_update_and_then_refuses_one(model_folder):
    def drift(**training):
        learner = Learner.from_pretrained(model_folder, method={"name": "lora", "lr": 1e-2}, training=training)
        learner.learn(Task("colours", tiny.examples("colours", 16)))
        return learner, learner.results["drift"][0]

    free = drift()[1]
    learner, held = drift(drift_budget=free / 3)
    assert free / 6 < held <= free / 3
    learner.configure(training={"drift_budget": held / 10})
    with pytest.raises(ParspError, match="is spent"):
        learner.learn(tiny.task("animals"))
    assert learner.results["tasks"] == ["colours"]
