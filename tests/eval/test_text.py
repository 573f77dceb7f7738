import pytest
import torch

import tiny
from parsp_mm import Example, Prediction, Task, registry


@pytest.mark.parametrize(("text", "score"), [(" World\n", 100), ("WORLD", 100), ("World.", 0), ("", 0)])
def test_accuracy_strips_and_lower_cases_and_nothing_more(text, score):
    assert registry.metrics.get("accuracy")().score(Example("?", "world"), Prediction(text=text)) == score


def test_nll_is_the_loss_per_answer_token_over_all_rows():
    learner = tiny.learner()
    task = Task("t", test=[Example("red", "warm"), Example("the ship", "big and cold and wild")], metric="nll")
    losses = []
    for row in learner.encode(task, "test"):
        predicted = learner.model(torch.tensor([row["input_ids"]])).logits[0].log_softmax(-1).tolist()
        losses += [-predicted[at - 1][label] for at, label in enumerate(row["labels"]) if label != -100]
    assert learner.evaluate(task) == pytest.approx(sum(losses) / len(losses), abs=1e-5)


@pytest.mark.parametrize(
    ("metric", "text", "score"),
    [
        ("exact-match", " the  Dogs, running!", 100),
        ("exact-match", "dogs running", 0),
        ("rouge-l-stemmed", "the dog runs", 100),
        ("rouge-l-stemmed", "dog", 50),
    ],
)
def test_the_text_benchmarks_own_scores(metric, text, score):
    found = registry.metrics.get(metric)().score(Example("?", "The dogs running"), Prediction(text=text))
    assert found == pytest.approx(score)
