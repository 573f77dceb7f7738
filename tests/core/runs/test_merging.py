import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.protection import pooling
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.tiles import Moment
from parsp_mm.report.merges import conflict_notes
from parsp_mm.report.summary import task_table
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    """A run of each task. All rows were given in memory, so the folders name none."""
    folder = tmp_path_factory.mktemp("apart")
    for name in tiny.WORDS:
        learner = Learner.from_pretrained(model_folder, method=tiny.METHOD)
        learner.learn(tiny.task(name, 32))
        learner._course.run.commit(folder / name)
    return {name: folder / name for name in tiny.WORDS}


@pytest.fixture(scope="module")
def pair(runs):
    Learner.merge([runs["colours"], runs["animals"]])._course.run.commit(folder := runs["sizes"].with_name("pair"))
    return folder


def files(learner):
    run = learner._course.run
    return {name: run.version(name) for name in run.names_in("")}


def moments(learner):
    memory, matrix = learner._course.memory(), learner._course.backbone.blocks[-1].output
    return torch.cat([memory.moment(matrix, part).tiles.flatten() for part in ("inputs", "gradients")])


def test_an_update_is_weighed_as_joint_least_squares_would():
    torch.manual_seed(0)
    matrix = tiny.adapter().blocks[-1].output
    prior, *inputs = (torch.randn(200, matrix.columns).double() * torch.rand(matrix.columns).add(1) for _ in range(4))
    wanted = [torch.randn(200, matrix.rows).double() for _ in inputs]

    def solved(some, targets):
        padded = torch.cat([*targets, torch.zeros(len(prior), matrix.rows)])
        return torch.linalg.lstsq(torch.cat([*some, prior]), padded).solution.T.float()

    sums = pooling.Sums([Moment.of(torch.cat([prior, one])) for one in inputs], [Moment.of(prior)] * 2)
    apart = {range(at, at + 1): [Delta(values=solved([inputs[at]], [wanted[at]]))] for at in range(3)}
    joint = solved(inputs, wanted)
    assert (
        torch.dist(pooling.added_up(matrix, pooling.weighed(matrix, sums, apart)).dense(), joint) < joint.norm() / 100
    )


def test_a_merge_knows_both_tasks_and_is_a_run_like_any_other(parsp, runs, pair, tmp_path):
    out = tmp_path / "run"
    assert parsp("merge", runs["animals"], runs["colours"], "--out", out).status == 0
    run = RunFolder.open(out)
    assert run.record.files == RunFolder.open(pair).record.files
    apart = [RunFolder.open(runs[name]).results["fp"] for name in run.results["tasks"]]
    assert run.results["ap"] == sum(apart) / 2 and run.results["fp"] >= run.results["ap"] - 15 > 60
    assert conflict_notes(run) == [] and "The merge" in (out / "report.html").read_text()
    tiny.write_rows(rows := tmp_path / "sizes.jsonl", tiny.examples("sizes", 8))
    assert parsp("learn", out, "--name", "sizes", "--train", rows).status == 0
    assert parsp("export", out, tmp_path / "adapter", "--lora").status == 0
    audit = audit_run(out)
    assert audit.failures == [] and [row[0] for row in audit.table.rows] == [
        "animals",
        "colours",
        "(the merge)",
        "sizes",
    ]
    assert parsp("undo", out).status == 0 and RunFolder.open(out).record.files == run.record.files
    assert "parsp forget" in parsp("undo", out).err and "no order" in parsp("ask", out, "a", "--after", "animals").err


def test_a_merge_merges_again_and_forgets_any_part_without_rows(parsp, runs, pair, tmp_path):
    again = Learner.merge([runs["sizes"], pair])
    assert files(again) == files(Learner.merge(list(runs.values())))
    again.save(run := tmp_path / "run")
    assert parsp("forget", run, "sizes").status == 0
    assert RunFolder.open(run).record.files == RunFolder.open(pair).record.files
    traces = (b'"sizes"', *(row.prompt.encode() for row in tiny.examples("sizes", 32)))
    assert not any(one in file.read_bytes() for file in run.rglob("*") if file.is_file() for one in traces)
    assert parsp("forget", run, "animals").status == 0
    assert RunFolder.open(run).record.files == RunFolder.open(runs["colours"]).record.files
    assert audit_run(run).failures == []


@pytest.mark.parametrize("undo_depth", [0, 2])
def test_what_runs_share_counts_once(runs, undo_depth):
    common, branches = Learner.load(runs["sizes"]), []
    for name in ("animals", "colours"):
        (branch := Learner.load(runs["sizes"])).configure(training={"undo_depth": undo_depth, "epochs": 2})
        branch.learn(tiny.task(name))
        branches.append(branch)
    assert files(Learner.merge([common, branches[0], branches[0]])) == files(branches[0])
    merged = Learner.merge(branches)
    assert merged.results["tasks"] == ["sizes", "animals", "colours"] and len(merged._course.memory().prototypes) == 6
    once = moments(branches[0]) + moments(branches[1]) - moments(common)
    # Without the memory of then, what both have is estimated.
    assert torch.dist(moments(merged), once) < (0.002 if undo_depth else 0.2) * once.norm()
    assert torch.dist(moments(merged), once) < torch.dist(moments(merged), once + moments(common)) / 2


def test_two_answers_to_the_same_requests_are_named(runs, model_folder):
    rival = Learner.from_pretrained(model_folder, method=tiny.METHOD)
    renamed = {"warm": "big", "cold": "cold"}
    rows = [
        [replace(row, answer=renamed[row.answer]) for row in tiny.task("colours", 32).rows(s)]
        for s in ("train", "test")
    ]
    rival.learn(Task("rival", *rows))
    run = Learner.merge([runs["colours"], rival])._course.run
    same, like = conflict_notes(run)[:2]
    apart = [RunFolder.open(runs["colours"]).results["fp"], rival.results["fp"]]
    assert [row[3] for row in task_table(run.record).rows] == apart != run.results["matrix"][-1]
    assert "colours and rival" in same and "4 of their test rows" in same
    assert all(word in like for word in ("made up", "warm", "big"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"seed_of_base": 1}, "base models' weights"),
        ({"system": "Be brief."}, r"system \(None and 'Be brief.'\)"),
        ({"template": tiny.TEMPLATE.replace("\n", "\n ")}, "chat templates"),
        ({"method": tiny.HARD}, "only parsp with projection: damped"),
        ({"method": "lora"}, "only parsp with projection: damped"),
    ],
)
def test_runs_that_do_not_fit_are_refused_with_the_reason(runs, settings, reason):
    settings = {"method": tiny.METHOD} | settings
    model = tiny.model(seed=settings.pop("seed_of_base", 0))
    other = Learner(model, tiny.tokenizer(settings.pop("template", tiny.TEMPLATE)), **settings)
    with pytest.raises(ParspError, match=reason):
        Learner.merge([runs["colours"], other])


def test_a_clash_of_names_and_a_damaged_run_are_refused(parsp, runs, model_folder, tmp_path):
    (namesake := Learner.from_pretrained(model_folder, training={"epochs": 1})).learn(tiny.task("colours", 8))
    with pytest.raises(ParspError, match="named 'colours'"):
        Learner.merge([runs["colours"], namesake])
    damaged = shutil.copytree(runs["sizes"], tmp_path / "damaged")
    (damaged / "tasks/001/update.safetensors").unlink()
    outcome = parsp("merge", runs["colours"], damaged, "--out", tmp_path / "out")
    assert outcome.status == 2 and "update.safetensors" in outcome.err and not (tmp_path / "out").exists()


def test_tasks_taught_apart_give_one_run_as_jobs_and_under_a_launcher(parsp, config, tmp_path):
    options = ["--parts", "2", "--set", "training.epochs=1"]
    first = parsp("run", config, "--out", jobs := tmp_path / "jobs", *options, "--part", "2")
    assert first.status == 0 and "1 of 2 parts are not finished" in first.err and not (jobs / "merged").exists()
    for _ in range(2):
        assert "Kept (FP)" in parsp("run", config, "--out", jobs, *options, "--part", "1").out
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free.getsockname()[1])]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", *address]
    subprocess.run([*launcher, "-m", "parsp_mm", "run", config, "--out", tmp_path / "launched", *options], check=True)
    merges = [RunFolder.open(tmp_path / way / "merged") for way in ("jobs", "launched")]
    assert merges[0].record.tasks[-1].fingerprint == merges[1].record.tasks[-1].fingerprint
    assert json.loads((jobs / "merged/results.json").read_text())["anchors"].keys() == {"general"}


def test_a_picture_task_merges_with_a_text_task(tmp_path):
    folder, files = tiny_media.save(tmp_path / "model", "idefics3"), tiny_media.pictures(tmp_path)
    rows = [Example(f"{word} one", name, image=path) for name, path in files.items() for word in tiny.FILLERS[:4]]
    learners = [Learner.from_pretrained(folder, method=tiny.METHOD) for _ in range(2)]
    for learner, task in zip(learners, [Task("naming", rows, rows), tiny.task("animals")], strict=True):
        learner.learn(task)
    (merged := Learner.merge(learners))._course.run.commit(tmp_path / "run")
    assert any(label.medium for label in merged._course.memory().prototypes)
    assert None not in merged.results["matrix"][-1] and audit_run(tmp_path / "run").failures == []


def test_a_run_of_an_earlier_release_merges_and_forgets(tmp_path):
    old = shutil.copytree(Path(__file__).parents[2] / "releases/format-4", tmp_path / "old") / "damped"
    (branch := Learner.load(old)).undo()
    branch.learn(Task("new", tiny.examples("sizes", 8), epochs=1))
    (merged := Learner.merge([old, branch])).forget(first := branch.results["tasks"][0])
    merged._course.run.commit(tmp_path / "run")
    assert first not in merged.results["tasks"] and audit_run(tmp_path / "run").failures == []
