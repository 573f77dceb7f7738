import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

import tiny
from parsp_mm import Example, Learner, ParspError, check_adapter
from parsp_mm.data.media.images import load_image
from parsp_mm.methods.method import make_method
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.replay import keep_in_reservoir
from tiny_classifiers import learner, task

METHODS = ["gpm", "sgp", "trgp", "cgp", "fs-dgpm", "owm", "adam-nscl", "multitask", "er-res", "a-gem", "full"]
METHODS += ["gpcns", "gpm+gpcns", "sgp+gpcns", "trgp+gpcns"]

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("resnet", {"name": name}) for name in METHODS),
        ("resnet", {"name": "gpcns", "alpha": None, "gradient_rows": None}),
        ("vit", {"name": "parsp", "sparsity": 0.3, "rank": 8}),
        ("vit", {"name": "parsp", "sparsity": 0.3, "rank": 8, "source": "both"}),
        ("vit", {"name": "lora"}),
        ("vit", {"name": "sgp+gpcns"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_a_stream_learns_resumes_bit_for_bit_and_passes_its_audit(family, method, classifiers, tmp_path):
    whole = learner(classifiers[family], method)
    statistics = [buffer.clone() for buffer in whole.model.buffers()]
    whole.learn(task("warm"))
    whole.save(tmp_path)
    resumed = Learner.load(tmp_path)
    for one in (whole, resumed):
        assert one.learn(task("cold"))["cold"] >= 80
    assert tiny.same_weights(tiny.weights(whole.model), tiny.weights(resumed.model))
    assert all(map(torch.equal, statistics, whole.model.buffers())) and tiny.hooks(whole.model) == 0
    resumed.save(tmp_path)
    assert audit_run(tmp_path).failures == [] and resumed._course.record.tasks[1].delta_norm > 0


@pytest.mark.parametrize("name", ["small-alexnet", "reduced-resnet18"])
def test_an_untrained_network_is_drawn_from_the_seed_and_exports(name, tmp_path):
    assert len(check_adapter(f"untrained:{name}")) == 3
    taught = Learner.from_pretrained(f"untrained:{name}", method="gpm", training={"epochs": 1}, seed=3)
    taught.learn(task("cold", 4))
    taught.save(tmp_path / "run")
    Learner.load(tmp_path / "run").export(tmp_path / "plain")
    exported = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "plain")
    assert tiny.same_weights(tiny.weights(exported), tiny.weights(taught.model))
    assert exported.config.id2label == {0: "blue", 1: "green"}


def test_an_export_gives_the_learners_answers_in_plain_timm(classifiers, tmp_path):
    import timm

    taught = learner(classifiers["resnet"], "gpm")
    for name in ("warm", "cold"):
        taught.learn(task(name))
    taught.export(tmp_path / "plain")
    plain = timm.create_model(f"local-dir:{tmp_path / 'plain'}", pretrained=True).eval()
    names = json.loads((tmp_path / "plain/config.json").read_text())["label_names"]
    assert names[4:] == ["pink", "red", "yellow", "blue", "green"]
    for row in task("warm").rows("test"):
        logits = plain(taught.processor(load_image(row.image))["pixel_values"])[0]
        assert names[4 + int(logits[4:7].argmax())] == taught.ask(replace(row, choices=["red", "pink", "yellow"]))
        assert names[4 + int(logits[4:].argmax())] == taught.ask(Example("", image=row.image))


def test_with_every_old_input_covered_gpm_keeps_the_old_loss_and_plain_training_does_not(classifiers):
    old, changes = replace(task("cold", 2), test=task("cold", 2).train, metric="nll"), {}
    for method in ({"name": "gpm", "threshold": 1.0}, {"name": "full", "optimiser": "sgd", "lr": 0.05}):
        taught = learner(classifiers["resnet"], method, epochs=1)
        changes[method["name"]] = abs(taught.learn(old)["cold"] / taught.learn(task("warm"))["cold"] - 1)
    assert changes["gpm"] < 1e-3 < changes["full"]


def test_an_anchor_without_a_head_is_protected(classifiers):
    taught = learner(classifiers["vit"], {"sparsity": 0.3, "rank": 8}, epochs=1)
    taught.protect(replace(task("plain"), test=None))
    taught.learn(task("cold"))
    assert taught._course.record.tasks[0].constrained


def test_a_failed_task_leaves_no_head_and_a_repeated_head_is_frozen(classifiers):
    taught = learner(classifiers["resnet"], "gpm")
    taught.learn(task("warm"))
    heads, before = taught._course.backbone.task_heads, tiny.weights(taught.model)
    values = heads.values()
    with pytest.raises(KeyError), taught.constrained(task("cold")):
        raise KeyError
    assert tiny.same_weights(before, tiny.weights(taught.model))
    taught.learn(replace(task("warm"), name="again"))
    assert torch.equal(heads.values(), values)
    with pytest.raises(ParspError, match="no head has the classes blue, green"):
        taught.evaluate(task("cold"))


def test_trgp_scores_what_it_trained_and_needs_the_task_id(classifiers, tmp_path):
    taught = learner(classifiers["resnet"], {"name": "trgp+gpcns", "trust": 0.0})
    taught.learn(task("warm"))
    cold = task("cold", metric="nll")
    with taught.constrained(cold) as model, torch.no_grad():
        for weight in (one for one in model.parameters() if one.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
        in_training = taught.evaluate(cold)
    assert taught.results["matrix"][1][1] == pytest.approx(in_training, rel=1e-3)
    assert any(name.endswith("scale") for name in taught._course.kept_apart())
    with pytest.raises(ParspError, match="needs the task id"):
        taught.ask(Example("", image=cold.rows("test")[0].image))
    with pytest.raises(ParspError, match="cannot be merged"):
        taught.export(tmp_path / "plain")
    with pytest.raises(ParspError, match="task id at test time"):
        tiny.learner(method="trgp")


def test_grouped_convolutions_are_named_and_stay_frozen(classifiers, capsys):
    taught = learner(classifiers["grouped"], "gpm", epochs=1)
    assert "layer1.0.conv2" in capsys.readouterr().err
    before = tiny.weights(taught.model)
    taught.learn(task("cold"))
    after = tiny.weights(taught.model)
    moved = {name.removeprefix("timm_model.") for name in before if not torch.equal(before[name], after[name])}
    assert "conv1.weight" in moved and "layer1.0.conv2.weight" not in moved


def test_checks_pass_and_a_method_for_neurons_refuses_a_convnet(classifiers):
    assert [len(check_adapter(classifiers[family])) for family in ("resnet", "vit")] == [3, 7]
    with pytest.raises(ParspError, match="neurons and heads"):
        learner(classifiers["resnet"], "parsp")


@pytest.mark.parametrize(
    "method", [{"name": "sgp+gpcns"}, {"name": "gpm"}, {"name": "a-gem"}, {"projection": "hard", "source": "gradients"}]
)
def test_language_models_take_the_same_methods(method, tmp_path, model_folder):
    taught = Learner.from_pretrained(model_folder, method=method, training={"epochs": 1})
    for name in ("colours", "animals"):
        taught.learn(tiny.task(name))
    taught.save(tmp_path)
    assert audit_run(tmp_path).failures == [] and taught._course.record.tasks[1].delta_norm > 0


@pytest.mark.parametrize(("new", "expected"), [([1.0, 1.0], [1.0, 1.0]), ([-1.0, 1.0], [0.0, 1.0])])
def test_a_gem_removes_only_a_conflict(new, expected):
    weight = torch.nn.Parameter(torch.zeros(2))
    make_method({"name": "a-gem"}).rehearse(
        lambda rows: (weight @ torch.tensor(rows)).backward(), new, [2.0, 0.0], [weight]
    )
    assert weight.grad.tolist() == expected


def test_the_reservoir_is_bounded_and_even():
    counts = Counter()
    for seed in range(200):
        run = RunFolder(SimpleNamespace(tasks=[], files={}))
        for stage, size in enumerate((10, 30, 60)):
            run.record.tasks.append(SimpleNamespace(train_rows=size))
            keep_in_reservoir(run, [Example("p", "a")] * size, 20, 3 * seed + stage)
        assert not run.has("reservoir-002.jsonl")
        counts.update(row["stage"] for row in run.rows("reservoir-003.jsonl"))
    assert [counts[stage] / 200 for stage in (1, 2, 3)] == pytest.approx([2, 6, 12], abs=0.4)


def test_bwt_leaves_out_the_last_task():
    taught = tiny.learner(method={"name": "full", "lr": 0.02}, training={"epochs": 4})
    for name in tiny.WORDS:
        taught.learn(tiny.task(name))
    matrix, last = taught.results["matrix"], len(tiny.WORDS) - 1
    assert taught.results["bwt"] == pytest.approx(sum(matrix[-1][at] - matrix[at][at] for at in range(last)) / last)
    assert taught.results["bwt"] < 0 and taught.results["acc"] == taught.results["fp"]
