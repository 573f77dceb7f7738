import json

import pytest
from PIL import Image

from parsp_mm import Example, Task
from parsp_mm.data.metric_choice import default_metric, suited_metric
from parsp_mm.studies.grid import plan_runs

ANSWERS = {
    "labels": (lambda at: ["billing", "card_payment_wrong_exchange_rate"][at % 2], "accuracy"),
    "numbered labels": (lambda at: str(at % 3), "accuracy"),
    "one long label": (lambda at: "late" if at else "the parcel came but some of it was not there", "accuracy"),
    "names": (lambda at: f"Mill Lane {at}", "accuracy"),
    "codes": (lambda at: f"{at:05}", "accuracy"),
    "Chinese labels": (lambda at: ["退货申请", "物流查询"][at % 2], "accuracy"),
    "numbers": (lambda at: f"{at * 250.5:,}", "final-answer"),
    "repeated numbers": (lambda at: str(at % 4 * 12), "final-answer"),
    "explained options": (lambda at: "AB"[at % 2] + "\nA clause has a subject and a verb.", "final-answer"),
    "solutions": (lambda at: f"First add one to each side, then halve what is left.\n#### {at}", "final-answer"),
    "boxed": (lambda at: rf"So it is $\boxed{{\frac{{1}}{{{at}}}}}$.", "final-answer"),
    "headings": (lambda at: f"#### Mill {at}\nIt stood by the river.", "rouge-l"),
    "prose": (lambda at: f"Mill {at} stood by the river and ground oats, rye and barley", "rouge-l"),
    "repeated sentences": (lambda at: f"We open at {at % 2} on weekdays.", "rouge-l"),
    "Chinese prose": (lambda at: f"今天天气很好，我们{at}点去公园。", "rouge-l"),  # noqa: RUF001
    "Thai prose": (lambda at: f"วันนี้อากาศดีมากเราจะไปสวนสาธารณะกัน{at}", "rouge-l"),
    "objects": (lambda at: json.dumps({"note": "a b c d e f g h i j", "count": at}), "json"),
    "only like JSON": (lambda at: f"[mill {at}]", "accuracy"),
}


def conversation(answer, prompt="?"):
    turn = answer if isinstance(answer, dict) else {"content": answer}
    return Example(messages=[{"role": "user", "content": prompt}, {"role": "assistant", **turn}])


@pytest.fixture
def init(parsp, tmp_path):
    def tasks(*arguments):
        said = parsp("init", *arguments, "--out", tmp_path / "made.yaml")
        assert said.status == 0, said.err
        found = plan_runs(str(tmp_path / "made.yaml"))[0].config.tasks
        assert all(task.digests() for task in found)
        return found

    return tasks


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("form", [lambda answer: Example("?", answer), conversation], ids=["plain", "conversation"])
@pytest.mark.parametrize("kind", ANSWERS)
def test_the_metric_suits_the_answers(kind, form):
    answer, metric = ANSWERS[kind]
    rows = [form(answer(at)) for at in range(20)]
    assert suited_metric(Task("t", rows[:17], rows[17:]))[0] == metric


@pytest.mark.parametrize(
    ("row", "metric"),
    [
        (lambda at, **_: Example("?", answers=[f"mill {at}", "the mill"]), "exact-match"),
        (lambda at, **_: Example("?", "It is by the river.", choices=["It is by the river.", "No"]), "accuracy"),
        (lambda at, **_: Example(text="The mill ground", answer="oats"), "cloze"),
        (lambda at, **_: Example(text=f"Mill {at} ground oats."), "nll"),
        (lambda at, **_: conversation("Hello." if at else {"tool_calls": [{"name": "count"}]}), "tool-calls"),
        (lambda at, image, **_: Example("it", image=image, box=(1, 1, 4, 4)), "grounding"),
        (lambda at, image, **_: Example("it", image=image, point=(1, 1)), "nll"),
        (lambda at, image, **_: Example("hold", image=image, heatmap=image), "affordance"),
        (lambda at, image, **_: Example("?", image=image, answers=["red"] * 3 + ["pink"]), "vqa"),
        (lambda at, image, **_: Example("?", image=image, answers=list("abcd")), "exact-match"),
        (lambda at, image, **_: Example("?", image=image, answers=["A red bus waits.", "A bus is red."]), "rouge-l"),
        (lambda at, audio, **_: Example("", "turn the light on" if at % 2 else "stop", audio=audio), "accuracy"),
        (lambda at, audio, **_: Example("", f"the mill ground {at} sacks of oats and of rye", audio=audio), "wer"),
        (lambda at, audio, **_: Example("", f"今天我们{at}点去公园", audio=audio), "cer"),
        (lambda at, audio, **_: Example(f"Who is {at}?", f"It is miller number {at}.", audio=audio), "rouge-l"),
    ],
)
def test_the_metric_suits_rows_of_other_forms(row, metric, tmp_path):
    import soundfile

    Image.linear_gradient("L").save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", [0.1, -0.1] * 2000, 16000)
    rows = [row(at, image=tmp_path / "a.png", audio=tmp_path / "a.wav") for at in range(6)]
    assert suited_metric(Task("t", test=rows))[0] == metric


def test_with_no_metric_named_accuracy_gives_way_only_where_it_cannot_score(capsys):
    assert default_metric(Task("t", test=[Example(text="The mill ground oats.")])) == "nll"
    assert default_metric(Task("t", test=[Example("?", "The mill ground oats.")])) == "accuracy"
    assert "--metric rouge-l" in capsys.readouterr().err


def test_init_scores_long_answers_as_prose(init, tmp_path):
    rows = [{"prompt": f"Describe mill {at}.", "answer": ANSWERS["prose"][0](at)} for at in range(10)]
    (task,) = init(write(tmp_path / "mills.jsonl", rows))
    assert (task.metric, len(task.rows("train")), len(task.rows("test"))) == ("rouge-l", 8, 2)


def test_init_holds_no_document_out(init, tmp_path):
    (task,) = init(write(tmp_path / "mills.jsonl", [{"text": f"Mill {at} ground oats."} for at in range(5)]))
    assert (task.metric, len(task.rows("train")), len(task.rows("test"))) == ("nll", 5, 5)


def test_init_scores_a_document_by_the_facts_in_its_answers(init, tmp_path):
    (tmp_path / "handbook.md").write_text("# The shop\n\nPriya Oakes manages it.")
    (task,) = init(
        tmp_path / "handbook.md", write(tmp_path / "handbook-test.jsonl", [{"prompt": "Who?", "answer": "Priya"}])
    )
    assert (task.name, task.metric) == ("handbook", "fact")


def test_init_trains_on_a_file_too_small_to_divide(init, tmp_path):
    (task,) = init(write(tmp_path / "one.jsonl", [{"prompt": "Two mugs", "answer": '{"count": 2}'}]))
    assert (task.metric, len(task.rows("train")), task.test) == ("json", 1, None)


def test_init_names_the_row_that_is_at_fault(parsp, tmp_path):
    file = write(tmp_path / "rows.jsonl", [{"prompt": str(at), "answer": "" if at == 6 else "a"} for at in range(9)])
    assert "line 7" in parsp("init", file, "--out", tmp_path / "made.yaml").err
    assert not (tmp_path / "made.yaml").exists()


def test_init_knows_a_folder_for_each_label(init, tmp_path):
    for at in range(10):
        (folder := tmp_path / "birds" / ["wren", "rook"][at % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), at).save(folder / f"{at}.png")
    (tmp_path / "birds" / "README.md").write_text("Ten birds.")
    (task,) = init(tmp_path / "birds")
    assert (task.format, task.metric, len(task.rows("train"))) == ("label-folders", "accuracy", 8)


@pytest.mark.parametrize(("name", "count"), [("pages/a.md", 1), ("pages", 2), ("pages/*.md", 2), ("pages/**/*.md", 2)])
def test_init_takes_a_document_a_folder_and_a_glob(init, tmp_path, name, count):
    (tmp_path / "pages").mkdir()
    for page in "ab":
        (tmp_path / "pages" / f"{page}.md").write_text(f"Page {page}. The mill stood by the river.")
    (task,) = init(tmp_path / name)
    assert (task.name, task.metric, len(task.rows("train"))) == ("pages" if count > 1 else "a", "nll", count)


def test_init_asks_whether_a_column_is_the_answer_and_takes_the_reply(parsp, init, tmp_path):
    file = tmp_path / "tickets.csv"
    file.write_text("text,category\n" + "".join(f"Ticket {at},{['billing', 'late'][at % 2]}\n" for at in range(10)))
    refused = parsp("init", file, "--out", tmp_path / "made.yaml")
    assert refused.status == 2 and "category" in refused.err
    (task,) = init(file, "--set", "columns.prompt=text", "--set", "columns.answer=category")
    assert (task.metric, {row.answer for row in task.rows("train")}) == ("accuracy", {"billing", "late"})


def test_eval_scores_documents_with_no_metric_named(parsp, finished, tmp_path):
    said = parsp("eval", finished, "--test", write(tmp_path / "pages.jsonl", [{"text": "the ship is big"}]))
    assert json.loads(said.out)["metric"] == "nll"
