from statistics import fmean

import pytest
import torch
from torch.nn.functional import normalize

import tiny
from parsp_mm import Task
from parsp_mm.model.tracing import Trace
from parsp_mm.protection.subspaces import Subspaces

SETTINGS = {"keep": 8, "rows": 99, "positions": None}


def remembered(adapter, **settings):
    memory = Subspaces(**{"form": "bounded"} | SETTINGS | settings)
    for seed, name in enumerate(tiny.WORDS):
        memory = memory.remember(adapter, tiny.encoded(adapter, name, 12), seed)
    return memory


@pytest.mark.parametrize("form", ["bounded", "dense"])
def test_each_tasks_coverage_is_close_to_that_of_its_real_activations(form):
    adapter = tiny.adapter()
    memory, exact = remembered(adapter, form=form, keep=32), []
    readers = {matrix.source: matrix.module for block in adapter.blocks for matrix in block.matrices}
    for name in tiny.WORDS:
        with adapter.batch(tiny.encoded(adapter, name, 12)) as batch:
            found = Trace(len(positions := torch.cat(batch.positions)))
            found.record(adapter, batch, positions, readers.values())
        inside = [
            normalize(found.inputs[module]) @ memory.basis(source, None, 16, 0.5).directions
            for source, module in readers.items()
        ]
        exact.append(fmean(float(part.square().sum(dim=1).mean()) for part in inside))
    assert max(exact) < 0.95
    assert memory.task_coverage(16, 0.5) == pytest.approx(exact, abs=0.03)


def test_the_rank_grows_to_its_target_and_no_further_than_the_budget():
    adapter = tiny.adapter()
    fixed, grown = remembered(adapter), remembered(adapter, coverage=0.8, budget=10**9)
    assert min(one["covered"] for one in fixed.capacity(4, 1).values()) < 0.6
    for source, one in grown.capacity(4, 1).items():
        assert 0.8 <= one["covered"] < 0.88
        assert grown.basis(source, None, 4, 1).directions.shape[1] == one["width"] - one["free"]
    held = remembered(adapter, coverage=0.99, budget=40_000)
    size = sum(tensor.nbytes for name, tensor in held.tensors.items() if name.endswith("moment"))
    assert 30_000 < size <= 40_000


@pytest.mark.parametrize(
    ("method", "warning"),
    [
        ({"rank": 2}, "later tasks may disturb sizes"),
        ({"rank": 2, "coverage_target": 0.99, "memory_budget_gb": 1e-5}, "miss coverage_target"),
        ({"rank": 46, "max_protected_share": 1}, "dimensions free"),
    ],
)
def test_both_ways_of_failing_are_announced(method, warning, capsys):
    learner = tiny.learner(method=method | {"projection": "hard"})
    learner.protect(Task("sizes", tiny.examples("sizes", 16)))
    assert warning in capsys.readouterr().err


def test_the_record_has_each_tasks_coverage_and_its_repeated_test_rows(tmp_path, no_figures):
    learner = tiny.learner(method=tiny.HARD)
    learner.protect(Task("sizes", tiny.examples("sizes", 8)))
    rows = tiny.examples("colours", 4)
    learner.learn(Task("colours", rows, [*rows[:2], *tiny.examples("animals", 3)]))
    (entry,) = learner._course.record.tasks
    assert (list(entry.coverage), entry.test_rows_in_train) == (["sizes", "colours"], 2)
    learner.save(tmp_path)
    assert (tmp_path / "tables/coverage.csv").read_text().count("\n") == 3
