import json
from statistics import fmean

import pytest

from parsp_mm.report.confidence import chance_of_order, confidence
from parsp_mm.store.folder import RunFolder


def test_the_area_is_the_share_of_pairs_in_order():
    right, wrong = [0.9, 0.5, 0.5, 1.0, 0.1], [0.5, 0.2, 0.95]
    pairs = [(one > other) + (one == other) / 2 for one in right for other in wrong]
    assert chance_of_order(right, wrong) == pytest.approx(100 * fmean(pairs)) and chance_of_order(right, []) is None


def test_the_report_has_the_confidence_that_predict_gives(parsp, finished):
    run = RunFolder.open(finished)
    stored = run.predictions(-1, "colours")
    lines = parsp("predict", finished, "--input", finished.with_name("colours-test.jsonl")).out.splitlines()
    given = [json.loads(line)["confidence"] for line in lines]
    assert [row["confidence"] for row in stored] == pytest.approx(given, abs=2e-3)
    name, rows, right, _, reaching, *_ = confidence(run).tables[0].rows[0]
    assert (name, rows, right) == ("colours", 12, pytest.approx(run.results["matrix"][-1][0]))
    assert reaching == pytest.approx(100 * fmean(one >= 0.5 for one in given))
