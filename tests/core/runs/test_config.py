import json
import shutil

import pytest

import tiny
from parsp_mm import ParspError
from parsp_mm.protection.moments import GENERAL_SAMPLES
from parsp_mm.protection.observing import POSITIONS_PER_PASS
from parsp_mm.studies.grid import dry_run, plan_runs

MISTAKES = {
    "trainng.epochs=1": "unknown key 'trainng'. Did you mean 'training'?",
    "method.sparsty=0.1": "method: unknown key 'sparsty'. Did you mean 'sparsity'?",
    "method.sparsity=5": "5% is 0.05",
    "method.lr=fast": "method.lr should be a valid number",
    "method.name=lorra": "Did you mean 'lora'?",
    "training.epochs=0": "training: epochs must be above 0",
    "training.log_with=wandb": "pip install wandb",
    "tasks.1.metric=acuracy": "tasks.1: unknown metric 'acuracy'",
    "tasks.1.trian=x": "Did you mean 'train'?",
    "tasks.1.train=nowhere.csv": "nowhere.csv: no such file",
    "tasks.1.train=empty.jsonl": "empty.jsonl: no rows",
    "tasks.1.train=null": "task 'animals' has no train rows",
    "tasks.1.name=colours": "two tasks or anchors are named 'colours'",
    "tasks.5.name=x": "unknown entry '5'",
    "tasks=[]": "tasks is empty",
    "model=null": "the key 'model' is missing",
    "model=./nowhere": "no model here",
    "model=strange": "model type `strange`",
    "adapter=gpt2": "Fix the adapter's `layers`",
    "device=abacus": "device 'abacus' is not available",
    "max_tokens=4": "leave no room for the prompt",
    "system=${NOT_SET_ANYWHERE}": "NOT_SET_ANYWHERE is not set",
    "seed": "--set takes key=value",
}


@pytest.fixture
def no_weights(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("the weights were loaded")

    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", fail)


@pytest.mark.parametrize(("assignment", "message"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_one_message_before_the_weights_load(parsp, config, tmp_path, no_weights, assignment, message):
    config.with_name("empty.jsonl").write_text("\n")
    config.with_name("strange").mkdir()
    (config.with_name("strange") / "config.json").write_text(json.dumps({"model_type": "strange"}))
    outcome = parsp("run", config, "--out", tmp_path / "run", "--set", assignment)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("method.lr=0.5", "method.lr was 0.01 and is now 0.5"),
        ("method.name=lora", "method.name was 'parsp' and is now 'lora'. Choose"),
        ("tasks.0.train=sizes.jsonl", "the rows of tasks.0.train have changed"),
        ("anchors=[]", "the anchors so far were general, and are now none"),
    ],
)
def test_a_folder_from_another_config_is_named(parsp, config, run_copy, no_weights, assignment, message):
    outcome = parsp("run", config, "--out", run_copy, "--set", assignment)
    assert outcome.status == 2
    assert message in outcome.err


def test_a_finished_run_is_only_shown_again_even_if_its_data_moved(parsp, config, run_copy, no_weights, no_figures):
    outcome = parsp("run", config, "--out", run_copy, "--set", "device=cpu")
    assert outcome.status == 0
    assert "Forget" in outcome.out


def test_a_folder_of_other_things_is_left_alone(parsp, config, no_weights):
    before = sorted(config.parent.iterdir())
    assert "holds no run" in parsp("run", config, "--out", config.parent).err
    assert sorted(config.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [("model: a\ntasks: [\n", "line 3: not valid YAML"), ("seed: 1\nseed: 2", "line 2: the key 'seed' appears twice")],
)
def test_broken_yaml_is_named_with_its_line(parsp, config, tmp_path, text, message):
    config.write_text(text)
    assert f"{config}: {message}" in parsp("run", config, "--out", tmp_path / "run").err


def test_yaml_text_stays_text_and_numbers_become_numbers(config, monkeypatch):
    monkeypatch.setenv("ROWS", "/data")
    config.write_text(
        "model: m\nmethod: {lr: 3e-6, null_space: no}\nprocessor: {use_fast: false}\n"
        "task_defaults: {max_test_rows: 5}\n"
        "tasks:\n  - {name: 007, train: '${ROWS}/a.csv', test: b.csv, choices: [yes, no, 1.0, null]}\n",
        encoding="utf-16",
    )
    parsed = plan_runs(str(config))[0].config
    task = parsed.tasks[0]
    assert (parsed.method["lr"], parsed.method["null_space"], parsed.processor) == (3e-6, False, {"use_fast": False})
    assert (task.name, list(task.choices), task.max_test_rows) == ("007", ["yes", "no", "1.0", "null"], 5)
    assert (task.train, task.test) == ("/data/a.csv", str(config.with_name("b.csv")))


def test_another_method_starts_from_its_own_defaults(config):
    method = plan_runs(str(config), ["method.alpha=4", "method.name=lora"])[0].config.method
    assert (method["lr"], method["rank"], method["alpha"]) == (None, 8, 4)
    assert plan_runs(str(config), ["method.name=parsp"])[0].config.method["lr"] == tiny.METHOD["lr"]


def test_a_config_extends_a_neighbour_or_a_packaged_one(config):
    mine = config.with_name("mine.yaml")
    mine.write_text("extends: config.yaml\nmethod: {memory_rows: 5}\ntraining: {batch_size: 2}")
    found = plan_runs(str(mine))[0].config
    assert (found.method["memory_rows"], found.method["lr"], found.training["epochs"], len(found.tasks)) == (
        5,
        tiny.METHOD["lr"],
        6,
        2,
    )
    mine.write_text("extends: config.yaml\nmethod: lora")
    assert plan_runs(str(mine))[0].config.method["rank"] == 8
    mine.write_text("extends: demo")
    assert plan_runs(str(mine))[0].config.tasks[0].rows("train")
    mine.write_text("extends: mine.yaml")
    with pytest.raises(ParspError, match="extends itself"):
        plan_runs(str(mine))


@pytest.fixture
def shape(model_folder, tmp_path):
    """A wide model without weights."""
    shape = shutil.copytree(model_folder, tmp_path / "shape", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = json.loads((shape / "config.json").read_text()) | {"hidden_size": 2048, "intermediate_size": 16384}
    (shape / "config.json").write_text(json.dumps(settings))
    return shape


def test_a_dry_run_needs_no_weights_writes_nothing_and_follows_the_method(parsp, config, shape, tmp_path):
    options = ["--dry-run", "--out", tmp_path / "run", "--set", f"model={shape}"]
    done = parsp("run", config, *options, "--set", "grid.methods=[lora, {projection: hard}, full]")
    rows = [line.split() for line in done.out.splitlines() if "seed0" in line]
    weights, training, _, subspaces = zip(*([float(cell) for cell in row[1:5]] for row in rows), strict=True)
    assert weights == pytest.approx([3 * 3 * 2048 * 16384 * 4 / 2**30] * 3, abs=0.03)
    assert training[0] < training[1] < 4 * weights[0] < training[2]
    assert subspaces[0] == 0 < subspaces[1]
    assert not (tmp_path / "run").exists()
    config.with_name("animals.jsonl").write_text("{")
    assert "animals.jsonl, line 1" in parsp("run", config, *options).err


@pytest.mark.parametrize("anchors", ["[]", "[{name: known, train: animals.jsonl}]"])
def test_a_dry_run_counts_the_anchor_that_the_model_will_write(config, shape, anchors, monkeypatch):
    monkeypatch.chdir(config.parent)

    def subspaces(positions):
        method = json.dumps({"name": "parsp", "layer_share": 0.3, "memory_positions": positions})
        table = dry_run(plan_runs(str(config), [f"model={shape}", f"anchors={anchors}", f"method={method}"]), None)
        return table.rows[0][table.columns.index("subspaces")]

    # Several times a task's positions, of one layer's neurons and heads, and of the neurons that facts use.
    one_task = 1000 * (2 * 16384 + 48) * 4 / 2**30
    assert subspaces(2000) - subspaces(1000) == pytest.approx(GENERAL_SAMPLES * one_task, abs=0.02)


def test_a_dry_run_counts_the_backward_pass_that_the_damped_projection_observes(parsp, config, shape):
    options = ["--dry-run", "--set", f"model={shape}", "--set", "method=null", "--set", "training.batch_size=1"]
    done = parsp("run", config, *options, "--set", "grid.methods=[lora, parsp]")
    without, damped = (float(line.split()[2]) for line in done.out.splitlines() if "seed0" in line)
    assert without < 3 * POSITIONS_PER_PASS * 3 * 16384 * 4 / 2**30 < damped


def test_a_dry_run_counts_what_a_bf16_model_keeps_in_fp32(config, shape, monkeypatch):
    monkeypatch.chdir(config.parent)

    def on_host(dtype):
        table = dry_run(plan_runs(str(config), [f"model={shape}", "method=lora", f"dtype={dtype}"]), None)
        return table.rows[0][table.columns.index("on the host")]

    assert on_host("bfloat16") - on_host("float32") == pytest.approx(3 * 3 * 2048 * 16384 * 4 / 2**30, abs=0.03)
