import pytest

from parsp_mm.runs.config_file import packaged_configs
from parsp_mm.runs.grid import plan_runs


@pytest.mark.parametrize("name", sorted(packaged_configs()))
def test_every_packaged_config_is_valid(name, monkeypatch):
    monkeypatch.setenv("PARSP_DATA", "/data")
    assert all(cell.config.tasks for cell in plan_runs(name))


@pytest.mark.parametrize("name", sorted(packaged_configs()))
def test_every_packaged_config_finds_its_rows(name, real_data):
    assert plan_runs(name)[0].config.identity()["tasks"]


def test_the_demo_needs_no_data_and_tests_on_unseen_prompts():
    tasks = plan_runs("demo")[0].config.tasks
    assert len(tasks) == 3
    for task in tasks:
        assert not {row.prompt for row in task.rows("train")} & {row.prompt for row in task.rows("test")}
