import json
import re
from dataclasses import dataclass

import pytest
import torch
import transformers

import tiny
from parsp_mm import DirectUpdate, Learner, Method, ParspError, Task, register_method, registry
from parsp_mm.methods.method import make_method
from parsp_mm.model.checkpointing import is_checkpointing
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")

PARSP = tiny.HARD
VARIANTS = [
    {"name": name, "lr": 1e-2} for name in registry.methods.entries() if "trgp" not in name and name != "cgp"
] + [
    PARSP,
    PARSP | {"mask": "random"},
    PARSP | {"null_space": False},
    PARSP | {"protect_anchors": False},
    PARSP | {"memory": "dense", "attribution": "exact"},
    PARSP | {"replay": 0.25},
]


def stored(model_folder, method=tiny.METHOD, **settings):
    return Learner.from_pretrained(model_folder, method=method, training={"epochs": 2}, **settings)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", VARIANTS, ids=lambda method: "-".join(map(str, method.values())))
def test_every_method_learns_and_a_reloaded_run_goes_on_as_an_unbroken_one(method, dtype, model_folder, tmp_path):
    unbroken = stored(model_folder, method, dtype=dtype)
    first, second = tiny.task("colours", metric="nll"), tiny.task("animals", metric="nll")
    assert unbroken.evaluate(first) > unbroken.learn(first)["colours"]
    unbroken.save(tmp_path / "run")
    reloaded = Learner.load(tmp_path / "run")
    for learner in (unbroken, reloaded):
        learner.learn(second)
        assert tiny.hooks(learner.model) == 0
        assert {weight.dtype for weight in learner.model.parameters()} == {getattr(torch, dtype)}
    assert tiny.same_weights(tiny.weights(unbroken.model), tiny.weights(reloaded.model))
    reloaded.save(tmp_path / "run")
    assert bool(audit_run(tmp_path / "run").failures) == (method.get("name") == "parsp-paper")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merged_lora_is_what_peft_computed(family):
    learner = tiny.learner(family, method={"name": "lora", "rank": 2, "alpha": 6})
    ids = torch.arange(3, 13)[None]
    before = learner.model(ids).logits
    with learner.constrained(tiny.task("colours")) as model, torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.normal_(std=0.05)
        unmerged = model(ids).logits
    assert not torch.allclose(before, unmerged, atol=0.1)
    torch.testing.assert_close(learner.model(ids).logits, unmerged, atol=1e-4, rtol=0)
    assert not any("lora" in name for name, _ in learner.model.named_modules())


def test_general_prompts_are_protected_only_when_no_anchor_is(capsys):
    bare, anchored, ablated = (tiny.learner(method=PARSP | keys) for keys in ({}, {}, {"protect_anchors": False}))
    bare.learn(tiny.task("colours"))
    assert "built-in general prompts are protected" in capsys.readouterr().err
    for learner in (anchored, ablated):
        learner.protect(tiny.task("sizes"))
        learner.learn(tiny.task("colours"))
    assert "built-in" not in capsys.readouterr().err
    assert [one._course.record.tasks[0].constrained for one in (bare, anchored, ablated)] == [True, True, False]


def test_a_short_row_limit_drops_the_general_prompts_that_do_not_fit(capsys):
    tiny.learner(method=PARSP, max_tokens=32).learn(tiny.task("colours"))
    assert 0 < int(re.search(r"so (\d+) built-in", capsys.readouterr().err)[1]) < 48


def test_runs_with_no_task_or_no_test_rows_can_be_saved_and_compared(parsp, model_folder, tmp_path):
    learner = stored(model_folder)
    learner.save(tmp_path / "runs/empty")
    learner.learn(Task("blind", tiny.examples("colours", 4)))
    learner.save(tmp_path / "runs/blind")
    assert (learner.results["matrix"], learner.results["fp"]) == ([[None]], None)
    outcome = parsp("compare", tmp_path / "runs", "--out", tmp_path / "comparison")
    assert (outcome.status, "empty" in outcome.err, "blind" in outcome.out) == (0, True, True)


def test_old_rows_are_stored_and_replayed_only_on_request(model_folder, tmp_path):
    for replay, steps in ((0, 4), (0.5, 6)):
        learner = stored(model_folder, {"name": "lora", "replay": replay})
        for name in ("colours", "animals"):
            learner.learn(Task(name, tiny.examples(name, 16)))
        learner.save(folder := tmp_path / str(replay))
        assert len(RunFolder.open(folder).record.tasks[1].losses) == steps
        prompts = [row.prompt.encode() for row in tiny.examples("colours", 16)]
        assert any(one in file.read_bytes() for file in folder.rglob("*.*") for one in prompts) == bool(replay)


def test_two_runs_in_one_process_do_not_affect_each_other_or_the_callers_randomness():
    alone, first, other = tiny.learner("gpt2"), tiny.learner("gpt2"), tiny.learner("gpt2", seed=1)
    state = torch.get_rng_state()
    for name in ("colours", "animals"):
        alone.learn(tiny.task(name))
    for name in ("colours", "animals"):
        other.learn(tiny.task(name))
        first.learn(tiny.task(name))
    assert tiny.same_weights(tiny.weights(alone.model), tiny.weights(first.model))
    assert not tiny.same_weights(tiny.weights(alone.model), tiny.weights(other.model))
    assert torch.equal(state, torch.get_rng_state())


def test_a_failure_after_merging_leaves_the_learner_as_it_was(monkeypatch):
    learner, clean = tiny.learner(), tiny.learner()
    for one in (learner, clean):
        one.learn(tiny.task("colours"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("parsp_mm.training.scoring.score_rows", lambda *_: 1 / 0)
        learner.learn(tiny.task("animals"))
    for one in (learner, clean):
        one.learn(tiny.task("animals"))
    assert tiny.same_weights(tiny.weights(learner.model), tiny.weights(clean.model))
    assert learner.results == clean.results


def test_a_users_method_is_one_registered_class(parsp, config, tmp_path, monkeypatch):
    monkeypatch.setattr(registry.methods, "_entries", registry.methods.entries())

    @register_method("one-layer")
    @dataclass(frozen=True, kw_only=True)
    class OneLayer(Method):
        layer: int = 0

        def begin(self, lesson):
            return DirectUpdate(lesson.adapter, [f"{self.layer}.mlp_out.0"])

    assert parsp("run", config, "--out", tmp_path / "run", "--set", "method={name: one-layer, layer: 2}").status == 0
    before, after = tiny.weights(tiny.model()), tiny.weights(Learner.load(tmp_path / "run").model)
    assert [key for key in before if not torch.equal(before[key], after[key])] == [
        "model.layers.2.mlp.down_proj.weight"
    ]


def test_the_default_rate_follows_the_models_size():
    adapter, method = tiny.adapter(), make_method({"name": "parsp"})
    assert method.learning_rate(adapter) == 1e-3
    adapter.size = 6.98e9
    assert 3e-6 <= method.learning_rate(adapter) <= 3e-5


def test_a_run_is_saved_elsewhere_whole_but_never_over_another(run_copy, tmp_path):
    learner, stale = Learner.load(run_copy), Learner.load(run_copy)
    learner.learn(tiny.task("sizes"))
    learner.save(run_copy)
    with pytest.raises(ParspError, match="has changed since it was opened"):
        stale.save(run_copy)
    learner.save(tmp_path / "other")
    assert audit_run(tmp_path / "other").failures == []
    with pytest.raises(ParspError, match="already holds a run"):
        learner.save(run_copy)


def train_with_trainer(learner, model, task, folder, **changes):
    settings = {"weight_decay": 0.1, "gradient_checkpointing": True, "learning_rate": 1e-2, "num_train_epochs": 3}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **settings | changes)
    collator = transformers.DataCollatorForSeq2Seq(learner.processor)
    transformers.Trainer(model, arguments, collator, learner.encode(task)).train()


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_the_context_manager_keeps_both_promises_under_trainer(mixed_precision, model_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    learner, names = Learner(model, tiny.tokenizer(), method=PARSP), list(model.state_dict())
    for name in ("colours", "animals"):
        task = tiny.task(name, metric="nll")
        before = learner.evaluate(task)
        with learner.constrained(task) as constrained:
            train_with_trainer(learner, constrained, task, tmp_path / "trainer", bf16=mixed_precision)
        assert learner.evaluate(task) < before - 1
    assert (tiny.hooks(model), list(model.state_dict())) == (0, names)
    assert "forward" not in vars(model)
    assert all(weight.requires_grad for weight in model.parameters())
    learner.save(tmp_path / "run")
    audit = audit_run(tmp_path / "run")
    assert (audit.promises, audit.failures) == (("region", "null space"), [])
    assert json.loads((tmp_path / "run/results.json").read_text())["tasks"] == ["colours", "animals"]


def test_a_mixed_precision_trainer_does_not_change_later_runs(tmp_path):
    before, after, other, task = tiny.learner(), tiny.learner(), tiny.learner(), tiny.task("colours")
    before.learn(task)
    with other.constrained(task) as model:
        train_with_trainer(other, model, task, tmp_path, bf16=True, num_train_epochs=1)
    after.learn(task)
    assert tiny.same_weights(tiny.weights(before.model), tiny.weights(after.model))


def test_after_an_exception_the_model_is_the_plain_one_from_before(tmp_path):
    learner, task = tiny.learner(), tiny.task("colours")
    before = tiny.weights(learner.model)
    with pytest.raises(KeyboardInterrupt), learner.constrained(task) as model:
        train_with_trainer(learner, model, task, tmp_path)
        raise KeyboardInterrupt
    assert tiny.same_weights(before, tiny.weights(model))
    assert (tiny.hooks(model), is_checkpointing(model), learner.results["tasks"]) == (0, False, [])


def test_weights_changed_behind_the_learners_back_are_noticed():
    learner = tiny.learner()
    with pytest.raises(ParspError, match="changed outside the learner"), learner.constrained(tiny.task("colours")):
        learner.model.lm_head.weight.data += 1
