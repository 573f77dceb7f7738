import json

import pytest

from parsp_mm.eval.text import Accuracy

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize("is_touched", [False, True])
def test_after_a_metric_changes_old_tasks_are_scored_unless_their_scores_would_differ(
    parsp, run_copy, config, monkeypatch, is_touched
):
    before, score = json.loads((run_copy / "run.json").read_text())["scores"], Accuracy.score
    monkeypatch.setattr(Accuracy, "version", Accuracy.version + 1)
    monkeypatch.setattr(Accuracy, "score", lambda *given: 7.0 if is_touched else score(*given))
    said = parsp("learn", run_copy, "--name", "sizes", "--train", config.with_name("sizes.jsonl"))
    *earlier, now = json.loads((run_copy / "run.json").read_text())["scores"]
    assert [{name: own[name] for name in old} for own, old in zip(earlier, before, strict=True)] == before
    assert (now["colours"] is None) == ("the metric accuracy has changed" in said.err) == is_touched
