"""`predict`, `ask` and `chat` on a stored run."""

import io
import json
import math

import openpyxl
import pytest
import torch
from filelock import lock_descriptor

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.training import predicting
from parsp_mm.training.course import Course


def lines(outcome):
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.fixture
def predict(parsp, finished, tmp_path):
    def call(content, *more, name="rows.csv", run=finished):
        (tmp_path / name).write_text(content)
        return parsp("predict", run, "--input", tmp_path / name, "--max-new-tokens", 3, *more)

    return call


@pytest.fixture
def shown(monkeypatch):
    """The rows as the model is asked them."""
    seen, answered = [], predicting.answered

    def watched(course, examples, *others):
        seen[:] = examples
        return answered(course, examples, *others)

    monkeypatch.setattr(predicting, "answered", watched)
    return seen


def test_each_row_has_one_line_with_its_own_columns(predict, parsp, finished, tmp_path):
    rows = [["id", "Question", "job"], ["007", "red", "a"], ["2", "", "b"], ["", "", ""], ["id", "Question", "job"]]
    found = lines(predict("".join(",".join(row) + "\n" for row in rows) + "\n"))
    assert [[line[name] for name in rows[0]] for line in found] == rows[1:]
    assert [line["prediction"] is None for line in found] == [False, True, True, False]
    assert list(found[1].items())[3:] == [("prediction", None), ("confidence", None)]
    assert [line["prompt"] for line in lines(predict("prompt\nred\n\nblue\n\n"))] == ["red", "", "blue"]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    assert lines(parsp("predict", finished, "--input", tmp_path / "rows.xlsx", "--max-new-tokens", 3)) == found


def test_no_column_of_a_json_row_is_lost_or_asked_about(predict):
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "no"}]
    rows = [
        {"id": 1, "prompt": "red", "rating": 1.5},
        {"id": 2},
        {"messages": turns, "label": False, "prediction": "x"},
    ]
    found = lines(predict("\n".join(map(json.dumps, rows)), name="rows.jsonl"))
    rows[2]["input_prediction"] = rows[2].pop("prediction")
    assert [{key: line[key] for key in list(line)[:-2]} for line in found] == rows
    assert found[0]["prediction"] == found[2]["prediction"]
    assert "no column 'prompt'" in predict('{"id": 1}\n{"id": 2}', name="rows.jsonl").err


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_confidence_is_the_probability_of_the_whole_answer(finished, shares_prefixes):
    course = Course.open(finished, None, "cpu", False)
    backbone, limit = course.backbone, 4
    backbone.shares_prefixes = shares_prefixes
    examples = [*tiny.examples("animals", 3), Example("red"), Example("and what of it?")]
    rows = [backbone.encode(example) for example in examples]
    for row, (_, confidence) in zip(rows, predicting.answered(course, examples, rows, limit), strict=True):
        tokens, chances = list(row.prompt), []
        while len(chances) < limit and not (chances and tokens[-1] in backbone.prompter.stop_tokens):
            with torch.no_grad():
                chance, token = backbone.model(torch.tensor([tokens])).logits[0, -1].softmax(dim=0).max(dim=0)
            tokens, chances = [*tokens, int(token)], [*chances, float(chance)]
        assert confidence == pytest.approx(math.prod(chances), rel=1e-3)


def test_many_rows_at_once_get_the_answers_that_each_gets_alone(finished):
    course, examples = Course.open(finished, None, "cpu", False), tiny.examples("animals", 70)
    examples = [Example(one.prompt + " red" * (at % 7)) for at, one in enumerate(examples)]
    rows = [course.backbone.encode(example) for example in examples]
    assert len(predicting._passes(course.backbone, rows, 3)) < len(course.backbone.passes(rows, 3))
    together = [prediction for prediction, _ in predicting.answered(course, examples, rows, 3)]
    assert together == [course.predict(example, 3) for example in examples]


def test_an_output_has_one_writer_and_one_job(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "ROWS_AT_ONCE", 2)
    out, rows = tmp_path / "out.jsonl", "id,prompt\n" + "".join(f"{at},red or blue {at}\n" for at in range(5))
    with out.open("ab") as other:
        lock_descriptor(other.fileno())
        assert "another process is writing" in predict(rows, "--out", out).err and not out.read_bytes()
    assert predict(rows, "--out", out).status == 0
    whole = out.read_bytes()
    out.write_bytes(begun := whole[: whole.index(b'"id": "3"')])
    for change in (["--set", "max_text_tokens=1"], ["--set", "cut=end"], ["--set", "instruction=Say"]):
        assert "something other" in predict(rows, "--out", out, *change).err
    assert "something other" in predict(rows.replace("\n0,", "\n9,"), "--out", out).err and out.read_bytes() == begun
    for _ in range(2):
        assert predict(rows, "--out", out).status == 0 and out.read_bytes() == whole


def test_a_tasks_instruction_is_used_or_asked_for(predict, parsp, model_folder, tmp_path, shown, no_figures):
    learner, run = Learner.from_pretrained(model_folder, training={"epochs": 1}), tmp_path / "run"
    (tmp_path / "colours.csv").write_text("prompt,answer\nred,warm\nblue,cold\n")
    learner.learn(Task("colours", tmp_path / "colours.csv", instruction="Which heat?", choices=["warm", "cold"]))
    learner.save(run)

    def asked(*arguments, **options):
        lines(predict(*arguments, run=run, **options))
        return shown[0].instruction, shown[0].choices

    assert asked("prompt\nred") == ("Which heat?", ("warm", "cold"))
    assert asked("instruction,prompt\nSay it.,red")[0] == "Say it."
    assert asked("prompt\nWhich heat? red") == ("", ())
    # This one's instruction is in its rows, and not in its settings.
    cat = [Example("cat", "pet", instruction="Which kind?")]
    learner.learn(Task("animals", cat, cat))
    learner.save(run)
    refused = predict("prompt\nred", run=run)
    assert refused.status == 2 and "animals: 'Which kind?'" in refused.err and "--task NAME" in refused.err
    assert asked("prompt\ncat", "--task", "animals") == ("Which kind?", ())
    assert asked("prompt\ncat", "--set", "instruction=") == ("", ())
    assert asked("prompt,answer\nred,warm", name="colours.csv")[0] == "Which heat?"
    turns = {"messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "cat"}]}
    asked(json.dumps(turns), "--task", "animals", name="rows.jsonl")
    assert shown[0].messages[1]["content"] == "Which kind?\ncat"
    assert "--task colours" in parsp("ask", run, "cat", "--max-new-tokens", 1).err
    assert parsp("ask", run, "cat", "--task", "animals").status == 0 and shown[0].instruction == "Which kind?"


def test_a_prompt_that_is_too_long_is_said_to_be_and_answered(parsp, finished, monkeypatch):
    long, limit = "red " * 3000, Course.open(finished, None, "cpu", False).backbone.prompter.limit
    asked = parsp("ask", finished, long, "--max-new-tokens", 2)
    assert (asked.status, "over the limit of tokens" in asked.err) == (0, True)
    assert "limit" not in parsp("ask", finished, "red", "--max-new-tokens", 2).err
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{long}\nred\n{'blue ' * (limit // 3)}\n"))
    chatted = parsp("chat", finished, "--max-new-tokens", 2)
    assert (chatted.status, chatted.out.count("\n") >= 3, "Not answered" in chatted.err) == (0, True, False)
    assert "without its middle" in chatted.err and "no longer reads its earliest turns" in chatted.err
