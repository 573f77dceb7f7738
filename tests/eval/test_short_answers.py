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
        ("coin-imagenet", "tabby cat", "", 100),
        ("coin-imagenet", "tabby cat", "Cat", 0),
        ("coin-grounding", "[0.1,0.1,0.5,0.5]", "[0.1, 0.1, 0.5, 0.4]", 100),
        ("coin-grounding", "[0.1,0.1,0.5,0.5]", "[0.1, 0.1, 0.5, 0.25]", 0),
        ("mllm-cl-medical", "lung", "The Lungs", 100),
        ("mllm-cl-medical", "lung", "Unanswerable lung", 0),
        ("mllm-cl-scene", "No.", "I see no car", 100),
        ("mllm-cl-scene", "no", "I know it", 0),
        ("mllm-cl-finance", "B", "b .", 100),
        ("mllm-cl-ability", "U.S. map", "a us map", 100),
        ("mllm-cl-ocr", "STOP", "It says stop", 100),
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


def test_cider_gives_the_scores_of_pycocoevalcap():
    accepted = [["a dog runs on the grass", "a brown dog is running"], ["two cats sleep on a bed"], ["a red bus"]]
    given = ["a dog is running on the grass", "a cat on a bed", "bus bus"]
    examples, metric = [Example("?", answers=some) for some in accepted], registry.metrics.get("cider")()
    metric.prepare(examples)
    scores = [metric.score(one, Prediction(text=text)) for one, text in zip(examples, given, strict=True)]
    assert scores == pytest.approx([336.03, 275.68, 87.17], abs=0.01)
