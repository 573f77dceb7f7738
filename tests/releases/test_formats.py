"""Run folders as each release stored them. `expected.json` has what those releases answered and exported."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.methods.parsp import Parsp
from parsp_mm.protection import tiles
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.moments import Moments
from parsp_mm.store import first_moments
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.training.loop import Training

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
ASKED = Task("t", test=[Example("colours: the red", "warm"), Example("animals: a wolf", "wild")], metric="nll")


@pytest.fixture
def copies(tmp_path, no_figures):
    return shutil.copytree(HERE, tmp_path / "releases")


def base_of(name):
    """Runs of format 4 find their model again, since it moved with them."""
    return None if name.startswith("format-4") else HERE / "format-1/model"


def weights_digest(folder):
    tensors = load_file(folder / "model.safetensors")
    parts = (name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_answers_and_exports_as_it_did_and_learns_another_task(parsp, name, copies, tmp_path):
    run, expected = copies / name, EXPECTED[name]
    model = ["--model", base_of(name)] if base_of(name) else []
    assert parsp("audit", run, *model).status == 0
    assert parsp("compare", run, "--out", tmp_path / "comparison").status == 0
    learner, stored = Learner.load(run, model=base_of(name)), json.loads((run / "results.json").read_text())
    assert stored.items() <= learner.results.items()
    as_it_was = pytest.approx(expected["loss"], abs=0.03 if "bf16" in name else 1e-3)
    assert learner.evaluate(ASKED) == as_it_was
    if "box loss" in expected:
        boxes = Task("t", test=run.with_name("data") / "boxes.jsonl", metric="nll")
        assert learner.evaluate(boxes) == pytest.approx(expected["box loss"], abs=1e-3)
    if "weights" in expected:
        assert parsp("export", run, tmp_path / "export", *model).status == 0
        assert weights_digest(tmp_path / "export") == expected["weights"]
        assert parsp("export", run, tmp_path / "first", "--after", stored["tasks"][0], *model).status == 0

    learner.protect(Task("more", train=[Example("the ship", "big")]))
    scores = learner.learn(Task("new", train=[Example("red", "warm")], test=[Example("blue", "cold")]))
    assert "new" in scores and None not in scores.values()
    learner.save(run)
    assert parsp("audit", run, *model).status == 0
    again = Learner.load(run)
    assert [row[:-1] for row in again.results["matrix"][:-1]] == stored["matrix"]
    assert again.evaluate(ASKED) == pytest.approx(learner.evaluate(ASKED))
    again.undo()
    assert again.evaluate(ASKED) == as_it_was


def test_a_config_goes_on_with_its_old_run(parsp, copies):
    config, run = copies / "format-4/damped.yaml", copies / "format-4/damped"
    config.write_text(config.read_text() + "  - {name: sizes, train: data/sizes.jsonl}\n")
    assert parsp("run", config, "--out", run).status == 0
    assert (
        parsp("learn", run, "--name", "colours", "--more", "--train", run.with_name("data") / "sizes.jsonl").status == 0
    )
    assert json.loads((run / "results.json").read_text())["tasks"] == ["colours", "animals", "sizes", "colours (2)"]


def test_a_file_that_now_reads_otherwise_is_scored_on_the_rows_that_the_run_stored(copies):
    learner = Learner.load(copies / "format-4/first-reading")
    scores = learner.learn(Task("new", [Example("red", "warm")], lr=1e-12))
    assert scores["passages"] == pytest.approx(learner.results["matrix"][0][0], abs=1e-5)


def old_learner(run, *, has_rows):
    learner = Learner.load(run)
    if not has_rows:
        learner._course.record.tasks[0].settings["train"] = str(run / "deleted.jsonl")
    return learner


def test_a_damped_run_takes_todays_prices_and_keeps_what_means_the_same(copies):
    record = RunFolder.open(copies / "format-4/corrected").record
    usual = Parsp(projection="damped", lr=0.01, layer_share=0.5).to_dict() | {"name": "parsp"}
    assert [place.method for place in (record.setup, *record.steps)] == [usual] * (1 + len(record.steps))
    assert Training(**record.setup.training) == Training(epochs=30, undo_depth=2)
    assert {task.residual_bound for task in record.tasks} == {10}


@pytest.mark.parametrize("has_rows", [True, False])
def test_an_old_memory_is_rebuilt_or_converted_and_the_old_bound_is_still_audited(has_rows, copies):
    run = copies / "format-4/damped"
    before = audit_run(run).table.rows
    learner = old_learner(run, has_rows=has_rows)
    learner.learn(tiny.task("sizes"))
    record, memory = learner._course.record, learner._course.memory()
    assert len(memory.prototypes) == (6 if has_rows else 2)
    assert list(record.tasks[-1].disturbance) == [entry.name for entry in record.remembered[:-1]]
    learner.save(run)
    assert (audit_run(run).failures, audit_run(run).table.rows[:2]) == ([], before)
    record.tasks[1].residual_bound = 0.9 * max(record.tasks[1].disturbance.values())
    learner.save(run)
    assert [failure.partition(" by ")[0] for failure in audit_run(run).failures] == [
        f"animals: it disturbs {max(record.tasks[1].disturbance, key=record.tasks[1].disturbance.get)}"
    ]


def test_a_converted_memory_holds_the_directions_of_a_rebuilt_one_at_least_as_firmly(copies):
    def memory(has_rows):
        course = old_learner(copies / "format-4/damped", has_rows=has_rows)._course
        course.mend_memory()
        return course.backbone, course.memory()

    # The scale is measured on general answers, which this tokenizer spells out, so that they feel a change far more.
    backbone, rebuilt = memory(True)
    _, converted = memory(False)
    assert set() < set(converted.matrices(backbone)) <= set(rebuilt.matrices(backbone)) and not converted.prototypes
    for matrix in converted.matrices(backbone):
        new, old = (one.moment(matrix, "inputs").tiles[0] for one in (rebuilt, converted))
        energies, directions = torch.linalg.eigh(new)
        assert ((directions.T @ old @ directions).diagonal() > energies / 2).all()
        change = {matrix.key: Delta(values=torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0)))}
        assert sum(converted.disturbance(change)) > 0.5 * sum(rebuilt.disturbance(change))


def test_a_converted_moment_holds_the_old_labels_and_closes_the_channels_that_were_left_out(monkeypatch):
    monkeypatch.setattr(first_moments, "MOST_CHANNELS", 20)
    monkeypatch.setattr(tiles, "WIDEST_TILE", 30)
    backbone, keys = tiny.adapter(), torch.randn(5, 20, generator=torch.Generator().manual_seed(0))
    means, steps = torch.eye(20)[:3].half(), torch.tensor([[7, 1], [8, 1], [7, 2]])
    parts = {"moment": keys.T @ keys, "sketch": torch.ones(20, 1, 8), "means": means, "steps": steps}
    old = {f"2.mlp_out.{name}": part for name, part in parts.items()}
    memory = Moments(rows=1, positions=None, layer_share=1, tensors=first_moments.converted(backbone, old))
    (matrix,) = memory.matrices(backbone)
    found, is_seen = (
        torch.block_diag(*memory.moment(matrix, "inputs").tiles)[:80, :80].float(),
        torch.arange(80) % 4 == 0,
    )
    owners = torch.arange(0, 80, 4) // 27
    labels = first_moments.LABELS_ENERGY * torch.tensor([0.5, 1, 0.5] + [0] * 17).diag()
    expected, seen = labels + keys.T @ keys * (owners[:, None] == owners), found[is_seen][:, is_seen]
    torch.testing.assert_close(seen / seen.trace(), expected / expected.trace(), atol=1e-3, rtol=0)
    assert found.diagonal()[~is_seen].min() > seen.trace()
    assert memory.sketch(matrix.key).flatten(1).any(dim=1).tolist() == is_seen.tolist()
