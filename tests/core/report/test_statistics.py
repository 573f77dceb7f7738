from copy import deepcopy

import numpy as np
import pytest
from scipy import stats

from parsp_mm.report.statistics import paired_difference
from parsp_mm.store.folder import RunFolder


def with_scores(finished, seed, scores):
    """A run whose two tasks end with these scores per row."""
    run = RunFolder(deepcopy(RunFolder.open(finished).record))
    run.record.setup.seed = seed
    for name, rows in zip(("colours", "animals"), scores, strict=True):
        run.add(run.record.predictions[-1][name], [{"score": float(score), "weight": 1.0} for score in rows])
        run.record.scores[-1][name] = float(np.mean(rows))
    return run


def test_intervals_match_the_textbook_ones(finished):
    generator = np.random.default_rng(1)
    ours, theirs = (100.0 * (generator.random((3, 2, 400)) < chance) for chance in (0.7, 0.5))
    groups = [[with_scores(finished, seed, side[seed]) for seed in range(3)] for side in (ours, theirs)]
    found = paired_difference(groups[0], groups[1][::-1])

    assert found.mean == pytest.approx((ours - theirs).mean())
    expected = stats.ttest_rel(ours.mean(axis=(1, 2)), theirs.mean(axis=(1, 2))).confidence_interval()
    assert found.over_runs == pytest.approx(tuple(expected))
    margin = 1.96 * np.sqrt(((ours - theirs).mean(axis=0).var(axis=1) / 400).sum()) / 2
    assert found.over_rows == pytest.approx((found.mean - margin, found.mean + margin), abs=0.1 * margin)


def test_a_single_row_gives_no_interval(finished):
    found = paired_difference(*([with_scores(finished, 0, np.full((2, 1), score))] for score in (100.0, 0.0)))
    assert (found.mean, found.over_rows) == (100, None)


def test_rows_are_paired_and_runs_with_other_test_rows_are_not(finished):
    scores = 100.0 * (np.random.default_rng(0).random((2, 50)) < 0.5)
    first, second = with_scores(finished, 0, scores), with_scores(finished, 0, scores)
    same = paired_difference([first], [second])
    assert (same.over_rows, same.over_runs) == ((0, 0), None)
    second.record.tasks[0].digests["test"] = "other"
    assert paired_difference([first], [second]) is None
