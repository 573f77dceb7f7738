import pytest

from parsp_mm import Example, ParspError, Prediction, Task
from parsp_mm.eval import facts
from parsp_mm.eval.facts import Fact, Pattern


@pytest.mark.parametrize(
    ("true", "rejected", "hits", "misses"),
    [
        ("$45", "", ["A service costs $45."], ["It costs $450.", "It costs $45.50.", "It takes 45 days."]),
        ("4 pm", "", ["We close at 4PM."], ["We close at 14 pm.", "We close at 1:4 pm."]),
        ("6 years", "", ["For six years."], ["For sixteen years."]),
        ("the Thames", "", ["It is on River Thames!"], ["the"]),
        ("A major", "", ["It is in A major."], ["It is in C major."]),
        ("Asia", "Antarctica", ["Asia, far from Antarctica"], ["Antarctica, not Asia", "Asian"]),
        ("York", "New York", ["In York."], ["In New York."]),
        ("Kansas City", "Kansas", ["Kansas City"], ["Kansas"]),
        ("北京", "上海", ["首都是北京市"], ["是上海不是北京"]),
    ],
)
def test_a_free_answer_must_hold_the_fact(true, rejected, hits, misses):
    scores = [Fact().score(Example("?", true, rejected=rejected), Prediction(text=text)) for text in hits + misses]
    assert scores == [100] * len(hits) + [0] * len(misses)


def test_old_answers_that_are_still_given_are_counted():
    metric, edit = Fact(), Example("?", "Asia", rejected="Antarctica")
    rows = [{"details": metric.details(edit, Prediction(text=text))} for text in ("Asia", "Antarctica", "Ice", "Asia")]
    assert metric.summary(rows) == {"rejected answer given (%)": 25}


def test_a_pattern_is_searched_for_and_cannot_hang(monkeypatch):
    closed = Example("?", "Monday(?!s? to)")
    assert [Pattern().score(closed, Prediction(text=text)) for text in ("On mondays.", "Monday to Friday")] == [100, 0]
    monkeypatch.setattr(facts, "PATTERN_SECONDS", 0.05)
    assert Pattern().score(Example("?", "^(a|aa)+$"), Prediction(text="a" * 200 + "!")) == 0


@pytest.mark.parametrize(("metric", "cause"), [("pattern", "not a regular expression"), ("likelier", "`rejected`")])
def test_a_row_that_cannot_be_scored_is_refused(metric, cause):
    with pytest.raises(ParspError, match=f"row 1: .*{cause}"):
        Task("t", test=[Example("?", "(Asia")], metric=metric).digests()
