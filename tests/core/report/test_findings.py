"""What a run says that it learned, lost and did not measure, and what it does not give away."""

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.report.findings import findings, never_given_notes
from parsp_mm.report.tables import without_folders
from parsp_mm.report.terminal import print_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.training import drift_control, learned
from parsp_mm.training.corrections import Asked, covered_rows

FORGETFUL = {"name": "full", "lr": 3e-3}


def taught(model_folder, *tasks):
    learner = Learner.from_pretrained(model_folder, method=FORGETFUL, training={"epochs": 12})
    for task in tasks:
        learner.learn(task)
    return learner


def said(learner, folder, capsys):
    learner.save(folder)
    print_run(RunFolder.open(folder), folder)
    return *capsys.readouterr(), (folder / "report.html").read_text()


@pytest.mark.parametrize("most", [256, 12])
def test_training_rows_are_scored_by_label_and_one_never_given_is_named(
    model_folder, tmp_path, capsys, monkeypatch, no_figures, most
):
    monkeypatch.setattr(learned, "MOST_ROWS", most)
    rows = tiny.examples("colours", 32)
    rows += [rows[0]] * 6 + [Example(rows[0].prompt, "big")]
    learner = taught(model_folder, Task("colours", rows))
    out, err, page = said(learner, tmp_path, capsys)
    (task,) = learner._course.record.tasks
    assert task.train_score == pytest.approx(learner.evaluate(Task("own", test=rows))) == pytest.approx(100 * 38 / 39)
    assert (task.train_share_scored < 1) == (most == 12)
    assert "big 0.00 (1, never given), cold 100.0 (16), warm 100.0 (22)" in out
    assert f'Never given: big. "{rows[0].prompt}" gets "warm", not "big"' in err
    assert "colours never gives: big" in page
    assert "No test rows: colours. Only the training rows were scored" in out and "Forget" not in out


def test_a_long_run_spells_out_only_its_last_labels_that_are_never_given():
    record = SimpleNamespace(tasks=[SimpleNamespace(name=f"t{number}") for number in range(100)])
    run = SimpleNamespace(record=record, labels=lambda _: [{"label": "big", "is_given": False}])
    *last, others = never_given_notes(run)
    assert last == [f"t{number} never gives: big." for number in range(95, 100)]
    assert others.endswith("t8, t9 and 85 more.")


def test_documents_and_sentences_are_scored_and_not_quoted(tmp_path, capsys, no_figures):
    learner = tiny.learner()
    learner.learn(Task("pages", [Example(text="the secret whale is big")]))
    learner.learn(
        Task("facts", [Example(word, f"the secret one is {word[0]}") for word in ("red", "rod", "ant", "art")])
    )
    assert [task.train_score >= 0 for task in learner._course.record.tasks] == [True, True]
    assert "what later tasks took away" in said(learner, tmp_path, capsys)[0]
    assert not [file for file in tmp_path.rglob("*.*") if b"secret" in file.read_bytes()]


def test_only_a_real_loss_is_named_once_and_with_a_changed_answer(model_folder, tmp_path, capsys, no_figures):
    learner = taught(model_folder, tiny.task("colours", 32))
    assert [note for note in findings(learner._course.run) if not note.startswith("Spill-over")] == []
    learner.learn(tiny.task("animals", 32))
    out, err, page = said(learner, tmp_path, capsys)
    run = RunFolder.open(tmp_path)
    pairs = zip(run.predictions(1, "colours"), run.predictions(2, "colours"), strict=True)
    first, last = next(pair for pair in pairs if not pair[1]["score"])
    assert f'"{first["prompt"]}" was answered "{first["prediction"]}", and now "{last["prediction"]}"' in out
    assert (out + err).count("Lost:") == page.count("Lost: colours") == 1
    assert "general answers have drifted" in err and "now begins" in err


def test_a_warning_of_drift_quotes_no_answer_that_has_stayed(monkeypatch, capsys):
    monkeypatch.setattr(drift_control, "NOTABLE_DRIFT", 1e-30)
    tiny.learner(method={"name": "full", "lr": 1e-6}).learn(tiny.task("colours"))
    err = capsys.readouterr().err
    assert "general answers have drifted" in err and "now begins" not in err


def test_a_correction_sets_apart_only_what_it_covers_before_and_after(parsp, model_folder, tmp_path, no_figures):
    test = tiny.examples("colours", 16, seed=1)
    learner = taught(model_folder, Task("colours", tiny.examples("colours", 32), test))
    before = learner.results
    fix = [Example(row.prompt, "small") for row in tiny.examples("colours", 32, seed=2) if "red" in row.prompt]
    scores = learner.learn(Task("fix", fix + [Example(row.prompt, "big") for row in test[2:3] * 2], corrects=True))
    others = Task("others", test=[row for at, row in enumerate(test) if "red" not in row.prompt and at != 2])
    assert scores["colours"] == pytest.approx(learner.evaluate(others)) and scores["colours"] < 100
    learner.save(tmp_path)
    run = RunFolder.open(tmp_path)
    for stage in (1, 2):
        apart = [at for at, row in enumerate(run.predictions(stage, "colours")) if not row["weight"]]
        assert apart == [0, 2, 4, 8, 12]
    assert run.results["ap"] == pytest.approx(Learner.load(tmp_path, after="colours").evaluate(others))
    assert "fix overrules test rows of colours: 5" in " ".join(findings(run))
    assert not any(f'"{word}"' in (tmp_path / "run.json").read_text() for word in ("warm", "small", "big"))
    assert "small" not in json.dumps(run.labels(run.record.tasks[1]))
    learner.undo()
    assert learner.results == before


def test_earlier_scores_are_restated_without_the_rows_that_were_overruled(model_folder):
    wrong = Example("colours: the red", "big")
    learner = taught(model_folder, Task("colours", tiny.examples("colours", 32), [wrong, *tiny.examples("colours", 3)]))
    assert learner.results["ap"] == 75
    learner.learn(Task("fix", [Example(wrong.prompt, "warm")], corrects=True, lr=1e-9))
    assert (learner.results["ap"], learner.results["forget"]) == (100, 0)
    learner.undo()
    assert learner.results["ap"] == 75


def test_a_task_that_is_wholly_overruled_is_not_forgotten(model_folder):
    old, new = ([Example("the red", answer)] * 8 for answer in ("warm", "big"))
    learner = taught(model_folder, Task("old", old, old[:1]), Task("new", new, new[:1], corrects=True))
    assert (learner.results["fp"], learner.results["forget"]) == (100, 0)


def asked(texts, answer, given=None):
    return [Asked(tuple(int.from_bytes(word.encode()) for word in text.split()), answer, given) for text in texts]


BILLING = ["my card was charged twice", "send me the invoice", "why this fee", "my refund is late", "a wrong price"]
BILLING += ["the invoice has a wrong fee", "was my refund sent", "this price is too high", "my card failed"]
OLD = asked(["why was my card charged", "my invoice is wrong", "the fee is high"], "billing")
OLD += asked(["my parcel is late", "send the parcel"], "shipping")


@pytest.mark.parametrize(
    ("correction", "covered"),
    [
        (asked(BILLING, "payments", "billing"), [0, 1, 2]),
        (asked(["send my invoice", "my invoice is late"], "papers", "billing"), [1]),
        (asked(["why this fee", "a wrong price"], "prices", "billing"), []),
        (asked(["my parcel is late"], "delays"), [3]),
        (asked(BILLING, "payments", "billing") + asked(["my invoice is wrong too"], "billing", "billing"), [0, 2]),
        (
            asked(BILLING, "payments", "billing") + asked(["my fee is late", "a late fee"], "payments", "shipping"),
            [0, 1, 2],
        ),
    ],
    ids=["a label", "one wording", "single cases", "the same prompt", "a split", "a few mistaken rows"],
)
def test_what_a_correction_covers(correction, covered):
    assert covered_rows(OLD, correction) == covered


def test_a_report_holds_no_path_and_no_escape_code(parsp, config, model_folder, tmp_path):
    config.write_text(config.read_text().replace("name: colours", 'name: "red\\e[31m\\a"'))
    outcome = parsp("run", config, "--out", tmp_path / "run", "--set", "training.epochs=1")
    assert outcome.status == 0 and "red\\x1b[31m" in outcome.out
    shown = [outcome.out, outcome.err, parsp("audit", tmp_path / "run").out]
    shown += [parsp("export", tmp_path / "run", tmp_path / "out", "--after", "red").err]
    shared = [file.read_text() for file in (tmp_path / "run/report.html", *tmp_path.glob("run/tables/*"))]
    assert not any(code in text for text in shown + shared for code in "\x1b\a")
    assert not any(str(place.parent) in text for text in shared for place in (model_folder, config))
    assert all(ElementTree.parse(file) for file in tmp_path.glob("run/figures/*.svg"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/a b/models/base", "base"),
        ("C:\\Users\\a\\mine.py:Mine", "mine.py:Mine"),
        ("lora model=/srv/base lr=1", "lora model=base lr=1"),
        ("org/model", "org/model"),
    ],
)
def test_paths_lose_their_folders(text, shown):
    assert without_folders(text) == shown
