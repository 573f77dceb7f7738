import pytest

from parsp_mm.data.task import sharing_reads
from parsp_mm.eval.probe import plan_probe
from parsp_mm.studies.config_file import packaged_configs
from parsp_mm.studies.grid import plan_runs

# These name splits or files that a subset for two cores lacks.
NEED_WHOLE_SETS = (
    *("coin", "ucit", "mllm-cl-domains", "mllm-cl-abilities"),
    "paper-anchor",
    "paper-probe",
    "probe-qwen2-audio",
    "gpcns-cifar100",
    "gpcns-superclass",
    "gpcns-miniimagenet",
)


def configs(name):
    return [plan_probe(name, ())[0]] if "probe" in name else [cell.config for cell in plan_runs(name)]


@pytest.mark.parametrize("name", sorted(packaged_configs()))
def test_every_packaged_config_is_valid(name, monkeypatch):
    monkeypatch.setenv("PARSP_DATA", "/data")
    # Finding boundaries reads the rows.
    monkeypatch.setattr("parsp_mm.studies.config.divided", lambda task: [task])
    assert all(config.tasks for config in configs(name))


@pytest.mark.parametrize(
    "name", [name for name in sorted(packaged_configs()) if not name.endswith((*NEED_WHOLE_SETS, "-qwen"))]
)
def test_every_packaged_config_finds_its_rows(name, real_data):
    with sharing_reads():
        assert configs(name)[0].identity()["tasks"]


@pytest.mark.parametrize("name", ["demo", "demo-vision", "demo-speech", "demo-probe"])
def test_the_demos_need_no_data_and_test_on_unseen_rows(name, monkeypatch):
    monkeypatch.delenv("PARSP_DATA", raising=False)
    (config,) = configs(name)
    for task in (*config.anchors, *config.tasks):
        assert task.rows("test") and not task.test_rows_in_train()


@pytest.mark.parametrize(
    ("name", "orders", "epochs", "sparsity", "rates"),
    [
        ("standard-cl", 3, 3, 0.05, (3e-6, 3e-5)),
        ("long-sequence", 3, 3, 0.17, (3e-6, 3e-5)),
        ("trace", 1, 5, 0.17, (1e-5, 2e-5)),
    ],
)
def test_the_papers_configs_have_table_5s_settings(name, orders, epochs, sparsity, rates, monkeypatch):
    monkeypatch.setenv("PARSP_DATA", "/data")
    for ending, rate in zip(("", "-qwen"), rates, strict=True):
        own = [config for config in configs(f"paper-{name}{ending}") if config.method["name"] == "parsp"]
        assert [(one.training["epochs"], one.method["sparsity"], one.method["lr"]) for one in own] == [
            (epochs, sparsity, rate)
        ] * orders
