"""Metrics that need more of a model than its answer's text."""

import pytest
import torch

import tiny
from parsp_mm import Example, Task

ROWS = {
    "plain": lambda answer, **more: Example("the ship", answer, **more),
    "cloze": lambda answer, **more: Example(text="the ship", answer=answer, **more),
    "conversation": lambda answer, **more: Example(
        messages=[{"role": "user", "content": "the ship"}, {"role": "assistant", "content": answer}], **more
    ),
}


def log_probability(learner, example, *, is_ended):
    (row,) = learner.encode(Task("t", test=[example]), "test")
    predicted = learner.model(torch.tensor([row["input_ids"]])).logits[0].log_softmax(-1).tolist()
    chances = [predicted[at - 1][label] for at, label in enumerate(row["labels"]) if label != -100]
    return sum(chances[:-1] if is_ended else chances)


@pytest.mark.parametrize("form", ROWS)
def test_likelier_compares_the_whole_of_both_answers(form):
    learner, row, pair = tiny.learner(), ROWS[form], ("warm", "big and cold")
    first, second = (log_probability(learner, row(text), is_ended=form != "cloze") for text in pair)
    task = Task("t", test=[row(pair[0], rejected=pair[1]), row(pair[1], rejected=pair[0])], metric="likelier")
    scored = learner._course.score_aside(task)
    assert [one["details"]["lead"] for one in scored] == pytest.approx([first - second, second - first], abs=1e-4)
    assert [one["score"] for one in scored] == [100 * (first > second), 100 * (second > first)]


def test_a_fact_is_found_late_in_a_long_answer():
    learner = tiny.learner(method={"name": "full", "lr": 5e-3}, training={"epochs": 60})
    learner.learn(Task("t", [Example("the ship", "the ship is big and wild and cold")]))
    assert learner.evaluate(Task("facts", test=[Example("the ship", "cold")], metric="fact")) == 100
