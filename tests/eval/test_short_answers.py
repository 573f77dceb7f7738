import pytest

from parsp_mm import Example, Prediction, registry


@pytest.mark.parametrize(
    ("metric", "true", "given", "score"),
    [
        ("anls", "Coca Cola", "coca  colas", 90),
        ("anls", "abcd", "abxy", 0),
        ("relaxed-accuracy", "200", "209.5", 100),
        ("relaxed-accuracy", "200", "211", 0),
        ("relaxed-accuracy", "0.4", "41%", 100),
        ("relaxed-accuracy", "Yes", "yes", 100),
        ("letter", "B", "The answer is (b).", 100),
        ("letter", "B. Paris", "B", 100),
        ("letter", "A", "A dog, so C", 0),
        ("contains", "Two", "I see two cars", 100),
        ("contains", "two", "", 0),
        ("bleu", "a cat sat on the mat", "a cat sat on the", 100 * 2.718282**-0.2),
    ],
)
def test_a_score_is_that_worked_out_by_hand(metric, true, given, score):
    assert registry.metrics.get(metric)().score(Example("?", true), Prediction(text=given)) == pytest.approx(score)


def test_the_whole_sets_bleu_takes_any_number_of_references():
    rows = [
        {"answer": "a b c d", "prediction": "a b c d"},
        {"answer": "x", "answers": ["e f g h"], "prediction": "e f g h"},
    ]
    assert registry.metrics.get("bleu")().summary(rows) == {"corpus BLEU": pytest.approx(100)}
