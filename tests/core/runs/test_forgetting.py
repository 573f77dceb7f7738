import shutil

import pytest

import tiny
from parsp_mm import Learner, ParspError, Task
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "parsp.lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def without(config, name):
    lines = [line for line in config.read_text().splitlines() if f"name: {name}," not in line]
    (other := config.with_name("without.yaml")).write_text("\n".join(lines))
    return other


@pytest.mark.parametrize(("name", "scoring"), [("colours", "all"), ("general", "all"), ("last", "ends")])
def test_the_run_is_file_for_file_one_that_never_had_it(parsp, config, tmp_path, name, scoring):
    config.write_text(f"{config.read_text()}  - {{name: last, train: sizes.jsonl}}\nscoring: {scoring}\n")
    for file, folder in ((config, "lived"), (without(config, name), "straight")):
        assert parsp("run", file, "--out", tmp_path / folder, "--set", "training.epochs=1").status == 0
    assert parsp("forget", tmp_path / "lived", name).status == 0
    lived, straight = (contents(tmp_path / folder) for folder in ("lived", "straight"))
    assert lived.keys() <= straight.keys() and all(one.startswith("memory-") for one in straight.keys() - lived.keys())
    assert [one for one in lived if lived[one] != straight[one]] == ["run.json"]
    records = [RunFolder.open(tmp_path / folder).record for folder in ("lived", "straight")]
    for record in records:
        record.homes, record.files = [], {}
    assert records[0] == records[1]


@pytest.mark.parametrize("harm", ["gone", "changed"])
def test_nothing_is_touched_without_a_later_tasks_rows(parsp, config, tmp_path, harm):
    parsp("run", config, "--out", run := tmp_path / "run", "--set", "training.epochs=1")
    file, before = config.with_name("animals.jsonl"), contents(run)
    file.unlink() if harm == "gone" else tiny.write_rows(file, tiny.examples("animals", 31))
    outcome = parsp("forget", run, "colours")
    assert outcome.status == 2 and str(file) in outcome.err and contents(run) == before
    assert "did you mean" in parsp("forget", run, "colors").err.lower()
    assert parsp("forget", run, "animals").status == 0 and audit_run(run).failures == []


@pytest.mark.parametrize("method", [tiny.HARD, {"name": "er-res", "buffer_rows": 6}])
def test_a_learner_forgets_in_place_with_the_rows_that_it_has(model_folder, tmp_path, method):
    def taught(*names):
        learner = Learner.from_pretrained(model_folder, method=method, training={"epochs": 1})
        for name in names:
            learner.learn(tiny.task(name))
        return learner

    lived, straight = taught("sizes", "colours", "animals"), taught("sizes", "animals")
    lived.save(tmp_path / "run")
    with pytest.raises(ParspError, match=r"taught again without 'colours'.*given in memory"):
        Learner.load(tmp_path / "run").forget("colours")
    model = lived.model
    lived.forget("colours")
    assert tiny.same_weights(tiny.weights(model), tiny.weights(straight.model)) and lived.results == straight.results
    lived.save(tmp_path / "run")
    straight.save(tmp_path / "straight")
    # The tiny model has the word as a token, and may write it by chance.
    counts = [sum(one.count(b"colours") for one in contents(tmp_path / name).values()) for name in ("run", "straight")]
    assert counts[0] == counts[1]


def test_an_anchor_that_is_only_scored_goes_without_any_rows(model_folder, tmp_path):
    learner = Learner.from_pretrained(model_folder, training={"epochs": 1})
    learner.protect(Task("watched", test=tiny.examples("sizes", 4)))
    learner.learn(tiny.task("colours"))
    learner.save(run := tmp_path / "run")
    (loaded := Learner.load(shutil.copytree(run, tmp_path / "copy"))).forget("watched")
    assert loaded.results == learner.results | {"anchors": {}}
    assert tiny.same_weights(tiny.weights(loaded.model), tiny.weights(learner.model))
