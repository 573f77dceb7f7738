"""A run over time: corrections, undoing, changed settings, moves and damage."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.scratch import Scratch
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.studies.grid import plan_runs
from parsp_mm.training.learned import is_in_doubt

pytestmark = pytest.mark.usefixtures("no_figures")
OLD = Path(__file__).parents[2] / "releases"


def fingerprints(folder):
    return [task.fingerprint for task in RunFolder.open(folder).record.tasks]


def memory_checksum(folder):
    record = RunFolder.open(folder).record
    return record.files[record.memory]


def test_undo_goes_back_bit_for_bit_and_a_run_learns_the_task_again(parsp, finished, run_copy):
    assert "Not yet learned: animals" in parsp("undo", run_copy).out
    assert fingerprints(run_copy) == fingerprints(finished)[:1] and not (run_copy / "tasks/002").exists()
    assert parsp("audit", run_copy).status == 0
    sizes = ["--train", finished.parent / "sizes.jsonl"]
    assert parsp("learn", run_copy, "--name", "other", *sizes, "--set", "training.batch_size=2").status == 0
    assert RunFolder.open(run_copy).record.tasks[1].training["batch_size"] == 2
    assert parsp("run", finished.parent / "config.yaml", "--out", run_copy).status == 0
    assert RunFolder.open(run_copy).results["tasks"] == ["colours", "other", "animals"]


def test_a_lost_memory_is_rebuilt_from_the_rows_or_says_what_it_lacks(parsp, finished, run_copy):
    (run_copy / RunFolder.open(run_copy).record.memory).unlink()
    assert "missing or changed" in parsp("run", finished.parent / "config.yaml", "--out", run_copy).err
    learner = Learner.load(run_copy)
    learner._course.mend_memory()
    learner.save(run_copy)
    assert memory_checksum(run_copy) == memory_checksum(finished)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_an_old_run_is_corrected_and_undone_or_says_what_it_lacks(name, tmp_path):
    learner = Learner.load(shutil.copytree(OLD / name / "run", tmp_path / "run"), model=OLD / "format-1/model")
    before = tiny.weights(learner.model)
    learner.learn(Task("fix", [Example("red", "cold")], corrects=True))
    assert learner._course.record.tasks[-1].method["projection"] == "hard"
    learner.save(tmp_path / "run")
    audit = audit_run(tmp_path / "run")
    assert audit.failures == [] and "fix is a correction" in audit.notes[0]
    learner.undo()
    assert tiny.same_weights(tiny.weights(learner.model), before)
    with pytest.raises(ParspError, match=r"only the old training rows.*given in memory"):
        learner.undo()
    assert learner.results["tasks"] == ["colours", "animals"]


def test_a_task_that_contradicts_an_earlier_one_names_the_flag(parsp, run_copy, tmp_path):
    rows = [row for row in RunFolder.open(run_copy).predictions(2, "animals") if row["score"]]
    tiny.write_rows(tmp_path / "new.jsonl", [Example(row["prompt"], "big") for row in rows])
    outcome = parsp("learn", run_copy, "--name", "new", "--train", tmp_path / "new.jsonl", "--set", "lr=1e-6")
    assert "from animals" in outcome.err and "--corrects" in outcome.err


def test_protect_and_more_rows(parsp, finished, run_copy):
    rows = ["--train", finished.parent / "sizes.jsonl"]
    assert parsp("protect", run_copy, "--name", "later", *rows).status == 0
    assert memory_checksum(run_copy) != memory_checksum(finished)
    assert parsp("learn", run_copy, "--name", "colours", "--more", *rows).status == 0
    assert [one.name for one in RunFolder.open(run_copy).record.remembered][-2:] == ["later", "colours (2)"]


def test_a_stream_is_taught_again_on_the_same_or_another_base(parsp, finished, tmp_path):
    assert parsp("run", finished, "--out", tmp_path / "same").status == 0
    assert fingerprints(tmp_path / "same") == fingerprints(finished)
    other = tiny.save(tmp_path / "qwen", "qwen2")
    assert parsp("run", finished, "--out", tmp_path / "new", "--set", f"model={other}").status == 0
    assert RunFolder.open(tmp_path / "new").record.setup.model == str(other)


def test_a_failed_run_goes_on_after_a_move_with_other_settings_and_without_old_rows(
    parsp, config, model_folder, finished
):
    shutil.copytree(model_folder, config.with_name("base"))
    keys = ["--set", "model=./base"]
    assert parsp("run", config, "--out", config.with_name("run"), *keys, "--set", "tasks.animals.lr=1e38").status == 2
    moved = config.parent.rename(config.parent.with_name("moved"))
    (moved / "colours.jsonl").unlink()
    (moved / "run/work").mkdir(exist_ok=True)
    (moved / "run/work/notes.txt").write_text("mine")
    shutil.rmtree(moved / "run/predictions")
    assert parsp("run", moved / "config.yaml", "--out", moved / "run", *keys).status == 0
    assert fingerprints(moved / "run") == fingerprints(finished) and (moved / "run/work/notes.txt").exists()
    again = moved.rename(moved.with_name("again"))
    assert parsp("learn", again / "run", "--name", "sizes", "--train", again / "sizes.jsonl").status == 0
    assert None not in RunFolder.open(again / "run").results["matrix"][2][:2]


def test_a_run_that_stopped_before_its_first_task_says_so(parsp, config, tmp_path):
    run = tmp_path / "run"
    assert parsp("run", config, "--out", run, "--set", "method.lr=1e38").status == 2
    for command in (
        ["audit", run],
        ["export", run, tmp_path / "out"],
        ["learn", run, "--name", "a", "--train", config.with_name("sizes.jsonl")],
    ):
        assert "is unfinished" in parsp(*command).err
    assert parsp("run", config, "--out", run).status == 0


def test_a_cell_that_diverges_does_not_stop_the_grid(parsp, config, tmp_path):
    config.write_text(config.read_text() + "grid: {methods: [{name: full, lr: 1e38}, lora]}\n")
    outcome = parsp("run", config, "--out", tmp_path / "grid", "--set", "training.epochs=1")
    assert outcome.status == 2 and "1 of 2 runs failed" in outcome.err and "lora" in outcome.out
    assert "learned no task" in parsp("compare", tmp_path / "grid", "--out", tmp_path / "both").err


def test_damage_and_edits_are_named(parsp, finished, run_copy, tmp_path):
    stored = json.loads((run_copy / "run.json").read_text())
    stored["scores"][1]["colours"] = 99.5
    (run_copy / "run.json").write_text(json.dumps(stored))
    assert "run.json was edited" in parsp("audit", run_copy).out
    assert "not valid UTF-8" in parsp("learn", run_copy, "--name", "a\udcff", "--train", "a.csv").err
    (run_copy / "run.json").unlink()
    assert "updates but no run.json" in parsp("run", finished.parent / "config.yaml", "--out", run_copy).err
    (tmp_path / "report.html").write_text("mine")
    assert parsp("compare", finished, "--out", tmp_path).status == 2
    assert (tmp_path / "report.html").read_text() == "mine"


def test_saved_work_whose_end_was_zeroed_is_not_used(tmp_path):
    Scratch(tmp_path).put("training", None, {"a": tiny.model().lm_head.weight})
    (file,) = tmp_path.iterdir()
    assert Scratch(tmp_path).get("training") is not None
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    assert Scratch(tmp_path).get("training") is None


def test_running_out_of_memory_is_one_message(parsp, finished, run_copy, monkeypatch):
    def fail(_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr("parsp_mm.training.session.Session.train", fail)
    outcome = parsp("learn", run_copy, "--name", "a", "--train", finished.parent / "sizes.jsonl")
    assert outcome.status == 2 and "training.batch_size" in outcome.err


def test_a_changed_tokenizer_is_refused_and_a_changed_template_or_wording_is_not_used(
    parsp, finished, model_folder, tmp_path
):
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<s>", "<s>!"))
    asked = parsp("ask", finished, "red", "--model", base, "--show-prompt")
    assert "template that it recorded" in asked.err and "<s>user" in asked.err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("parsp_mm.model.adapter.Adapter.answer_opening", "Well: ")
        assert "Well" not in Learner.load(finished)._course.backbone.render(Example("red"))
    words = tiny.tokenizer()
    words.add_tokens(["new"])
    words.save_pretrained(base)
    assert "the tokenizer has changed" in parsp("ask", finished, "red", "--model", base).err


@pytest.mark.parametrize(
    ("scores", "is_doubted"), [([0, 0, 100], True), ([0, 0, 30], True), ([20, 0, 30], False), ([0, 100, 100], False)]
)
def test_a_low_score_is_no_sign_of_failure_where_most_rows_earn_part_of_one(scores, is_doubted):
    assert is_in_doubt([{"score": score, "weight": 1} for score in scores]) == is_doubted


def test_a_packaged_config_resumes_in_a_folder_of_its_own_name(run_copy, monkeypatch):
    monkeypatch.chdir(run_copy.parent)
    run_copy.rename("demo")
    (packaged,) = plan_runs("demo", out=Path("demo"))
    (taught_again,) = plan_runs("demo", out=Path("new"))
    assert packaged.config.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert [task.name for task in taught_again.config.tasks] == ["colours", "animals"]
