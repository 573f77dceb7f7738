from concurrent.futures import ThreadPoolExecutor

import pytest

from parsp_mm import Example, Prediction
from parsp_mm.eval import maths
from parsp_mm.eval.final_answer import FinalAnswer


def score(true, text):
    return FinalAnswer().score(Example("?", true), Prediction(text=text))


@pytest.mark.parametrize(
    ("true", "hits", "misses"),
    [
        (
            "1",
            [r"\boxed{\frac{2}{2}}", "So x = 1.", r"\boxed{x=1}", r"\boxed{1} and the answer is final", "It is $1$."],
            [r"\boxed{\frac{1}{2}}", "The answer is 1/2", r"Answer: \frac{1}{2}", "Answer: 1 1/2", "Answer: 1½", "1e5"],
        ),
        (
            "2",
            ["$5 less $3 is $2", r"\boxed{\sqrt{4}}", "४ - २ = २", r"So \(1 + 1 = 2\)."],
            ["1/2", r"\sqrt{2}", "3^2", "3^{2}", r"2\pi", r"Answer: $2 + \sqrt{3}$", r"Answer: 2 + \sqrt{3}", "-$2"],
        ),
        (
            "9500",
            [r"\boxed{9{,}500}", r"\boxed{\$9,\!500}", r"9\,500", r"\boxed{9500 \text{ dollars}}", r"9.5 \times 10^3"],
            [r"\boxed{9.500}", "\N{MINUS SIGN}9500", r"\boxed{9500, 12}"],
        ),
        ("50", ["It is 50%.", r"\boxed{50\%}", r"\boxed{50^\circ}"], ["0.5", "It is 150"]),
        ("0.0000001", ["1e-7", r"\boxed{10^{-7}}"], ["0.0000002", r"\boxed{10^{-8}}"]),
        (r"So it is $\boxed{4}$.", [r"So it is $\boxed{4}$.", "4", r"\boxed{3}, no: \boxed{4.0}"], ["So it is 5.", ""]),
        ("Two and two. The answer is 4.", ["#### 4"], ["Two and two. The answer is 5."]),
        (
            r"\frac{1}{2}",
            ["0.5", "1/2", r"\boxed{\dfrac12}", r"It is $\frac{2}{4}$.", "Half of it is 1/2."],
            ["1", "2", r"Answer: \frac{1}{2} + 1", r"\boxed{\frac{1}{3}}"],
        ),
        (r"\boxed{(x+1)^2}", ["x^2 + 2x + 1", "The answer is $1 + 2x + x^2$."], ["x^2 + 1", "(y+1)^2"]),
        (r"\boxed{(1, 2)}", [r"\boxed{\left(1,2\right)}"], ["(2, 1)", "1"]),
        (r"\boxed{\text{(B)}}", [r"\boxed{B}", "B"], [r"\boxed{C}"]),
        (r"\boxed{\text{east}}", ["East"], [r"\boxed{seat}"]),
        ("2020-01-02", ["The answer is 2020-01-02."], ["2020-02-01", "2017"]),
        ("12/11/2020", ["12/11/2020."], ["12/2020/11"]),
        (r"\boxed{1\frac{1}{2} \text{ cups}}", ["It takes 1 1/2 cups.", "1.5"], ["1/2", "1"]),
        ("北京", ["北京。"], ["南京"]),
    ],
)
def test_a_value_is_right_in_any_form_and_no_part_of_one_is(true, hits, misses):
    assert {text: score(true, text) for text in hits + misses} == dict.fromkeys(hits, 100) | dict.fromkeys(misses, 0)


def test_an_answer_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path / 'ran'}').touch()"
    texts = [code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", rf"$\operatorname{{{code}}}(1)$"]
    assert [score(true, text) for true in ("1", "x^2") for text in texts] == [0] * 8
    assert not list(tmp_path.iterdir())


def test_an_answer_without_end_is_wrong_and_the_next_is_scored_in_any_thread(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(maths, "SECONDS", 0.5)
            assert pool.submit(score, "7", r"\boxed{9^{9^{9^{9^9}}}}").result() == 0
        assert pool.submit(score, "7", r"\boxed{\frac{14}{2}}").result() == 100
