import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsp_mm import Example, ParspError, Prediction, Task
from parsp_mm.eval.json_fields import JsonFields

ORDER = Example("?", '{"item": "mug", "count": 1, "to": {"town": "Leeds", "lines": ["a", "b"]}}')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab}`", max_size=2), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("old", "new", "score"),
    [
        ("1", "1.0", 100),
        ("mug", " Mug", 100),
        ("1", "true", 80),
        ("1", '"1"', 80),
        ("Leeds", "York", 80),
        ('"a", "b"', '"b", "a"', 60),
        ('"count": 1, ', "", 80),
        ('"count"', '"gift": null, "count"', 100 * 5 / 6),
        ("]}}", "]}", 0),
        ("]}}", ']}} or {"item": "jug"}', 0),
        ("1", "1e99999999999999999999", 0),
        pytest.param("1", "[" * 5000 + "]" * 5000, 0, id="deep"),
    ],
)
def test_each_field_counts_once(old, new, score):
    assert JsonFields().score(ORDER, Prediction(text=ORDER.answer.replace(old, new))) == pytest.approx(score)


@given(VALUES)
def test_layout_and_the_order_of_keys_do_not_count(value):
    true = {"z": value, "a": 1}
    text = f"Here it is:\n```json\n{json.dumps(true, indent=2, sort_keys=True, ensure_ascii=False)}\n```"
    assert JsonFields().score(Example("?", json.dumps(true)), Prediction(text=text)) == 100


def test_the_summary_names_each_field():
    metric, texts = JsonFields(), [ORDER.answer, ORDER.answer.replace('"b"', '"c"'), "A mug.", ORDER.answer]
    pairs = [(ORDER, Prediction(text=text)) for text in texts]
    assert metric.summary([{"score": metric.score(*pair), "details": metric.details(*pair)} for pair in pairs]) == {
        "all fields right (%)": 50,
        "unreadable (%)": 25,
        "field item (%)": 75,
        "field count (%)": 75,
        "field to.town (%)": 75,
        "field to.lines (%)": 50,
    }


def test_a_true_answer_that_is_not_json_is_refused_by_its_row():
    with pytest.raises(ParspError, match=r"row 2: .*not a JSON object"):
        Task("t", test=[ORDER, Example("?", "{'item': 'mug'}")], metric="json").digests()
