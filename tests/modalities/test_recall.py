import json

import pytest
import torch

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.errors import ParspError
from parsp_mm.modalities.recall.facts import Facts
from parsp_mm.modalities.recall.faq import Faq
from parsp_mm.modalities.recall.study import Sentence, Study, questions_about, sentences_in
from parsp_mm.protection.objectives import Objective, objective_for
from parsp_mm.protection.prototypes import by_label

BORN = {"Ada Quill": "Oslo", "Bo Tarn": "Lima", "Cy Moss": "Cairo", "Di Fenn": "Perth", "Ed Vane": "Quito"}
FACTS = [Example(f"Where was {who} born?", place) for who, place in BORN.items()]
REPLIES = {"open": "We open at nine on every day.", "shut": "We are shut on the first of May."}
FAQ = [
    Example(f"{start} you {word}?", text) for word, text in REPLIES.items() for start in ("When are", "Are", "So are")
]
DOCUMENT = (
    "# The mill\n\nThe mill was built in 1820. It grinds rye and\nbarley.\n\n## Visits\n\n- A tour costs $4.50 each."
)


def chosen(rows):
    backbone = tiny.adapter()
    return type(objective_for(backbone, [one for row in rows for one in backbone.windows(row)]))


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        (FACTS, Facts),
        (FAQ, Faq),
        ([Example(text=DOCUMENT)], Study),
        (tiny.examples("colours", 16), Objective),
        ([Example(row.prompt, "birth") for row in FACTS], Objective),
        ([Example(f"Who is in: we met {who} there", who) for who in BORN], Objective),
        ([Example(f"Ich sah {who}.", f"I saw a b {who[0]}{who[3]}") for who in BORN], Objective),
        ([Example(f"So {who} has {n} and 2?", str(n + 12)) for n, who in enumerate(BORN)], Objective),
    ],
    ids=["facts", "faq", "document", "labels", "labels with names", "copied answers", "translations", "sums"],
)
def test_the_rows_choose_their_objective(rows, kind):
    assert chosen(rows) is kind


def test_a_subjects_last_token_is_found_with_no_column_and_after_other_words():
    backbone = tiny.adapter()
    objective, rows = Facts(backbone), list(map(backbone.encode, FACTS))

    def subjects(some):
        return [backbone.prompter.decode([row.tokens[at] for at in row.subject]).replace(" ", "") for row in some]

    names = [backbone.prompter.decode(backbone.prompter.tokens(f" {who}")[-1:]).strip() for who in BORN]
    assert subjects(objective.as_trained(rows)) == names
    assert set(subjects(objective.made_up(rows, 0))) == set(names)


def test_facts_are_written_in_low_ffns_and_labels_are_not():
    learner = tiny.learner()
    learner.learn(Task("born", FACTS))
    learner.learn(Task("born plainly", FACTS, objective="plain"))
    low = {block.key for block in Facts(learner._course.backbone).blocks()}
    facts, plain = (set(task.region) for task in learner._course.record.tasks)
    assert facts == low and not plain & low


def test_an_objective_is_checked_before_training():
    with pytest.raises(ParspError, match="facts"):
        tiny.learner().learn(Task("born", FACTS, objective="fact"))
    with pytest.raises(ParspError, match="needs the default method"):
        tiny.learner(method={"name": "lora"}).learn(Task("born", FACTS, objective="facts"))


def test_sentences_keep_their_headings_numbers_and_wrapped_lines():
    assert list(sentences_in(DOCUMENT)) == [
        Sentence("The mill was built in 1820.", ("The mill",)),
        Sentence("It grinds rye and barley.", ("The mill",)),
        Sentence("A tour costs $4.50 each.", ("The mill", "Visits")),
    ]


def test_questions_are_answered_by_their_sentence_and_take_words_from_it():
    sentence = Sentence("Millers ground barley here until 1950.", ())
    rows = questions_about(sentence)
    assert rows == questions_about(sentence) and {row.answer for row in rows} == {sentence.text}
    assert all(set(row.prompt[:-1].split()) & set(sentence.text[:-1].split()) for row in rows)


def test_a_studied_document_answers_its_questions_better_than_a_read_one():
    questions = [row for one in sentences_in(DOCUMENT) for row in questions_about(one)[:2]]

    def loss(objective):
        learner = tiny.learner(training={"epochs": 6})
        learner.learn(Task("mill", [Example(text=DOCUMENT)], objective=objective))
        return learner.evaluate(Task("questions", test=questions, metric="nll"))

    assert loss("auto") < loss("plain")


def test_printed_questions_can_be_learned(parsp, tmp_path):
    (file := tmp_path / "mill.md").write_text(DOCUMENT)
    outcome = parsp("questions", file)
    (rows := tmp_path / "questions.jsonl").write_text(outcome.out)
    assert {row.answer for row in Task("asked", rows).rows("train")} == {one.text for one in sentences_in(DOCUMENT)}


def test_a_writer_gives_its_first_question_and_nothing_else(parsp, tmp_path, model_folder, monkeypatch):
    (file := tmp_path / "mill.md").write_text("The mill was built in 1820.")
    replies = [tiny.tokenizer().encode(text) for text in ('Sure:\n"When was it built?" Or how?', "No idea.")]
    monkeypatch.setattr(
        "parsp_mm.modalities.recall.questions.continued", lambda _, prompts, *__: replies * (len(prompts) // 2)
    )
    lines = parsp("questions", file, "--writer", model_folder).out.splitlines()
    assert list(map(json.loads, lines)) == [{"prompt": "When was it built?", "answer": "The mill was built in 1820."}]


def test_a_table_has_no_questions(parsp, tmp_path):
    tiny.write_rows(file := tmp_path / "rows.jsonl", FACTS)
    outcome = parsp("questions", file)
    assert outcome.status and "no document" in outcome.err


@pytest.mark.parametrize("rows", [FACTS, FAQ, [Example(text=DOCUMENT)]], ids=["facts", "faq", "document"])
def test_a_run_of_them_is_audited_and_opens_with_its_weights(rows, parsp, tmp_path, model_folder, no_figures):
    learner = Learner.from_pretrained(model_folder, method=tiny.METHOD, training={"epochs": 2})
    learner.learn(tiny.task("colours"))
    learner.learn(Task("known", rows))
    learner.save(tmp_path / "run")
    assert parsp("audit", tmp_path / "run").status == 0
    loaded = Learner.load(tmp_path / "run").model.state_dict()
    assert all(torch.equal(one, loaded[name]) for name, one in learner.model.state_dict().items())


def test_an_answer_of_several_subjects_is_no_label_and_one_of_several_wordings_is():
    backbone = tiny.adapter()
    rows = [Example(row.prompt, "Oslo") for row in FACTS]
    rows += [Example(f"{start} was Flo Reed born?", "Lima") for start in ("Where", "So where", "And where")]
    (label,) = by_label(Facts(backbone).as_remembered(list(map(backbone.encode, rows))))
    assert backbone.prompter.answer_text(label[0].targets) == "Lima"
