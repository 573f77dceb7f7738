"""Ways in which tools of this kind fail in silence, where no other test file has a place for them."""

from dataclasses import replace

import pytest
import torch
import transformers

import tiny
from parsp_mm import Learner, ParspError, Task
from parsp_mm.protection.deltas import Delta, merge
from parsp_mm.protection.spans import extension
from parsp_mm.protection.subspaces import Subspaces
from parsp_mm.store.audit import audit_run

pytestmark = pytest.mark.usefixtures("no_figures")


def test_no_threshold_depends_on_the_scale_of_the_statistics():
    rows = tiny.encoded(adapter := tiny.adapter())
    memory = Subspaces(form="bounded", keep=16, rows=9, positions=None, coverage=0.9).remember(adapter, rows, 0)
    powers = {"moment": 1, "sketch": 1, "energy": 2}
    scaled = {name: one * 2.0 ** (-20 * powers[name.rpartition(".")[2]]) for name, one in memory.tensors.items()}
    assert replace(memory, tensors=scaled).capacity(2, 1) == memory.capacity(2, 1)
    inputs = memory.tensors["1.mlp_in.moment"].double()
    assert extension(inputs[:, :0], inputs, 0.9).shape == extension(inputs[:, :0], 1e-9 * inputs, 0.9).shape


def test_stored_state_goes_by_layer_and_role_and_a_strange_key_is_an_error():
    adapters = [tiny.adapter(family) for family in ("llama", "gpt2")]
    assert all("1.mlp_out.0" in adapter.weights for adapter in adapters)
    with pytest.raises(ParspError, match=r"lacks: 9\.mlp_out\.0"):
        merge(adapters[0].weights, {"9.mlp_out.0": Delta(values=torch.zeros(1, 1))})


@pytest.mark.parametrize("method", ["parsp", "full"])
def test_a_tied_head_reloads_with_the_same_logits(method, tmp_path):
    learner = Learner(tiny.model(tie_word_embeddings=True), tiny.tokenizer(), method={"name": method, "lr": 1e-2})
    before, tokens = learner.model.lm_head.weight.clone(), torch.arange(9)[None]
    learner.learn(tiny.task("colours"))
    learner.export(tmp_path / "plain")
    assert torch.equal(before, learner.model.lm_head.weight) == (method == "parsp")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert torch.allclose(reloaded(tokens).logits, learner.model(tokens).logits, atol=1e-5)


def test_the_baseline_is_the_untouched_model_and_the_record_says_what_moved_and_where(finished, model_folder):
    learner, fresh = Learner.load(finished), Learner.from_pretrained(model_folder)
    record = learner._course.record
    anchor = Task(**record.anchors[-1].settings)
    assert learner.results["anchors"]["general"][0] == fresh.evaluate(anchor) != learner.evaluate(anchor)
    base = tiny.weights(fresh.model)
    first = Learner.from_pretrained(model_folder, method=record.setup.method, training=record.setup.training)
    first.protect(anchor)
    first.learn(Task(**record.tasks[0].settings))
    moved = torch.cat([(one - base[name]).flatten() for name, one in tiny.weights(first.model).items()]).norm()
    assert record.tasks[0].delta_norm == pytest.approx(float(moved), rel=1e-3)
    assert {"processes": "1", "torch": torch.__version__.partition("+")[0]}.items() <= {
        name: value.partition("+")[0] for name, value in record.tasks[0].environment.items()
    }.items()


def test_the_rendered_prompt_can_be_inspected(parsp, finished):
    shown = parsp("ask", finished, "colours: red", "--show-prompt").err
    turn = [{"role": "user", "content": "colours: red"}]
    assert tiny.tokenizer().apply_chat_template(turn, tokenize=False, add_generation_prompt=True).strip() in shown


def test_small_steps_add_up_in_fp32(model_folder, tmp_path):
    method = tiny.HARD | {"lr": 3e-6}
    learner = Learner.from_pretrained(model_folder, method=method, dtype="bfloat16", training={"epochs": 1})
    learner.learn(tiny.task("colours"))
    learner.save(tmp_path)
    audit = audit_run(tmp_path)
    found = dict(zip(audit.table.columns, audit.table.rows[0], strict=True))
    assert audit.failures == [] and float(found["|delta|"]) > 0 and float(found["lost to rounding"]) < 0.01
