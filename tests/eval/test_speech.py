import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsp_mm import Example, Prediction
from parsp_mm.eval.speech import CharacterErrorRate, WordErrorRate

WORDS = st.sampled_from(["a", "cat", "sat", "can't", "on", "mat"])


@pytest.mark.parametrize(("metric", "peer"), [(WordErrorRate(), jiwer.wer), (CharacterErrorRate(), jiwer.cer)])
@given(st.lists(st.tuples(st.lists(WORDS, min_size=1).map(" ".join), st.lists(WORDS).map(" ".join)), min_size=1))
def test_the_weighted_mean_is_jiwers_rate_over_the_whole_task(metric, peer, texts):
    pairs = [(Example("", true.upper()), Prediction(text=f"'{heard}', ")) for true, heard in texts]
    mean = sum(metric.score(*pair) * metric.weight(*pair) for pair in pairs) / sum(
        metric.weight(*pair) for pair in pairs
    )
    assert mean == pytest.approx(100 * peer(*map(list, zip(*texts, strict=True))))
