import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from parsp_mm import Example, Prediction
from parsp_mm.eval.final_answer import FinalAnswer
from parsp_mm.eval.generation import EditSimilarity, RougeL, Sari

TEXTS = st.lists(st.sampled_from(["The", "the", "bill,", "passed", "4-1.", "co_op"]), max_size=12).map(" ".join)


@given(TEXTS, TEXTS)
def test_rouge_l_matches_rouge_score(true, text):
    expected = RougeScorer(["rougeL"]).score(true, text)["rougeL"].fmeasure
    assert RougeL().score(Example("?", true), Prediction(text=text)) == pytest.approx(100 * expected)


@given(st.text("ab(", min_size=1, max_size=10), st.text("ab(", max_size=10))
def test_edit_similarity_matches_a_plain_table(true, text):
    row = list(range(len(text) + 1))
    for done, sign in enumerate(true, start=1):
        before, row = row, [done]
        for at, other in enumerate(text):
            row.append(before[at] if sign == other else 1 + min(before[at + 1], row[at]))
    expected = 100 * (1 - row[-1] / (len(true) + len(text)))
    assert EditSimilarity().score(Example("?", true), Prediction(text=text)) == pytest.approx(expected)


def test_placeholders_in_code_count_as_what_they_stand_for():
    example = Example("?", "f ( <NUM_LIT> , <NUM_LIT:2> , '<STR_LIT>' , '<STR_LIT:id>' )")
    assert EditSimilarity().score(example, Prediction(text="f ( 0 , 2 , '' , 'id' )")) == 100


def test_sari_gives_the_value_published_with_hugging_faces_metric():
    references = [
        "About 95 species are currently known.",
        "About 95 species are now accepted.",
        "95 species are now accepted.",
    ]
    example = Example("About 95 species are currently accepted.", answers=references)
    assert Sari().score(example, Prediction(text="About 95 you now get in.")) == pytest.approx(26.953601953601954)
    assert Sari().score(Example("a b c d e.", "a b f e."), Prediction(text="a b f e.")) == 100


@pytest.mark.parametrize(
    ("true", "hits", "misses"),
    [
        (
            "B",
            ["B", " B. Paris", "(B)", "A dog cannot. The answer is B.", "**B**", "I choose (B)"],
            ["A", "Because", "B is not it. Answer: C", ""],
        ),
        ("(A)", ["A", "Answer: (A) 12/11"], ["A guess would be (C)"]),
        ("B\nA clause has a subject.", ["B\nFor another reason."], ["A\nA clause has a subject."]),
        (
            "2 + 3 = 5\n#### 1200",
            ["So 600*2 = $1,200.", "The answer is 1200.0, as 2 x 600", "1800-1200"],
            ["1200 less 5", "-1200", "120"],
        ),
        ("yes", ["Yes.", "The answer is yes"], ["yesterday", "no, not yes"]),
    ],
)
def test_the_final_answer_is_found_in_its_reasoning(true, hits, misses):
    scores = [FinalAnswer().score(Example("?", true), Prediction(text=text)) for text in hits + misses]
    assert scores == [100] * len(hits) + [0] * len(misses)
