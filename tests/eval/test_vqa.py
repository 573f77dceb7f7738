import pytest

from parsp_mm import Example, Prediction
from parsp_mm.eval.vqa import OfficialVqa, Vqa, is_in_form, normalised


def asked(*answers):
    return Example("?", answers[0], answers=answers)


@pytest.mark.parametrize(("matches", "score"), [(0, 0), (1, 30), (2, 60), (3, 90), (4, 100), (9, 100)])
def test_the_official_values(matches, score):
    example = asked(*["cat"] * matches, *["dog"] * (10 - matches))
    assert Vqa().score(example, Prediction(text="Cat.")) == pytest.approx(score)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("\tThe  Two\ndogs. ", "2 dogs"),
        ("None", "0"),
        ("1,000", "1000"),
        ("1,000-ish", "1000ish"),
        ("3.5 m.", "3.5 m"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("red,blue", "red blue"),
        ("10:30", "10:30"),
        ("dont know", "don't know"),
        ("couldnt've", "couldn't've"),
        ("a man's oclock", "man's o'clock"),
        ("its well", "its well"),
    ],
)
def test_the_official_normalisation(given, expected):
    assert normalised(given) == expected


def test_the_official_scorer_does_not_normalise_where_all_agree():
    agreed, split, answer = asked(*["yes"] * 10), asked(*["yes"] * 9, "no"), Prediction(text=" Yes.")
    assert [OfficialVqa().score(row, answer) for row in (agreed, split)] == [0, 100]
    assert Vqa().score(agreed, answer) == 100


def test_a_single_answer_is_a_hit_or_a_miss():
    assert [Vqa().score(Example("?", "two"), Prediction(text=text)) for text in ("2", "3")] == [100, 0]


@pytest.mark.parametrize(
    ("true", "fitting", "unfitting"),
    [
        ("yes", "No.", "red"),
        ("2", "11", "0599"),
        ("2", "Three", "yes"),
        ("red", "dark blue", "0599"),
        ("red", "no", ""),
        ("red", "2 dogs", "right top 0300"),
    ],
)
def test_a_wrong_answer_is_told_from_a_wrong_form(true, fitting, unfitting):
    assert [is_in_form(asked(true), text) for text in (fitting, unfitting)] == [True, False]


def test_ranking_finds_knowledge_behind_a_lost_format():
    metric, yes, colour = Vqa(), asked(*["yes"] * 10), asked(*["red"] * 10)
    # Neither spelling of yes beats "no" alone.
    lost = Prediction(text="0599", log_probabilities={"yes": -9.5, "Yes": -9.5, "no": -9.0, "No": -20.0})
    pairs = [(yes, lost), (colour, Prediction(text="red"))]
    rows = [{"score": metric.score(*pair), "details": metric.details(*pair)} for pair in pairs]
    assert metric.summary(rows) == {"yes/no": 0, "other": 100, "wrong form (%)": 50, "yes/no by ranking": 100}
