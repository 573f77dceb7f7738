import csv
import json
import statistics

import pytest

import tiny
from parsp_mm import ParspError
from parsp_mm.store.folder import RunFolder
from parsp_mm.studies.grid import plan_runs

GRID = """
grid:
  methods:
    - PARSP
    - {name: lora, lr: 1e-2}
  seeds: [0, 1]
""".replace("PARSP", json.dumps(tiny.METHOD | {"label": "parsp"}))


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_grid_is_every_combination(config):
    axes = "  orders: {ab: [colours, animals], ba: [animals, colours]}\n  settings: {training.epochs: [1, 2, 3]}\n"
    config.write_text(config.read_text() + GRID + axes)
    cells = plan_runs(str(config))
    assert len({cell.folder for cell in cells}) == 2 * 2 * 2 * 3
    last = cells[-1].config
    assert cells[-1].folder == "lora-lr=1e-2-training.epochs=3-ba-seed1"
    assert (last.method["rank"], last.training["epochs"], last.seed, last.tasks[0].name) == (8, 3, 1, "animals")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("{methods: [lora, lora]}", "two runs would be named"),
        ("{orders: {a: [color]}}", "Did you mean 'colours'"),
        ("{seed: [1]}", "Did you mean 'seeds'"),
        ("{methods: [parsp, lora], settings: {method.sparsity: [0.1]}}", "unknown key 'sparsity'"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_run(config, grid, message):
    with pytest.raises(ParspError, match=message):
        plan_runs(str(config), [f"grid={grid}"])


def test_a_grid_shares_work_resumes_and_reports_means(parsp, config, finished, tmp_path, no_figures):
    config.write_text(config.read_text() + GRID)
    out = tmp_path / "grid"
    first = parsp("run", config, "--out", out, "--set", "grid.seeds=[0]")
    assert first.status == 0
    # The anchor and both tasks were scored before training by the first run alone.
    assert first.err.count("reusing saved predictions") == 3
    assert RunFolder.open(out / "parsp-seed0").results == RunFolder.open(finished).results

    second = parsp("run", config, "--out", out)
    assert second.err.count("already finished") == 2
    runs, means = table(out, "runs"), table(out, "means")
    finals = [float(run["FP"]) for run in runs]
    assert [mean["group"] for mean in means] == ["parsp", "lora lr=1e-2"]
    assert float(means[1]["FP"]) == pytest.approx(statistics.mean(finals[2:]))
    assert float(means[1]["FP sd"]) == pytest.approx(statistics.stdev(finals[2:]))
    (difference,) = table(out, "differences")
    assert difference["pairs"] == "2"
    assert float(difference["FP minus parsp's"]) == pytest.approx((sum(finals[2:]) - sum(finals[:2])) / 2)

    assert parsp("compare", out, finished, "--out", tmp_path / "both").status == 0
    assert len(table(tmp_path / "both", "runs")) == 5
    assert "holds a grid" in parsp("run", config, "--out", out, "--set", "grid=null").err
