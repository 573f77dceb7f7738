import json
from collections import Counter

import peft
import pytest
import scipy.linalg
import torch

import tiny
from parsp_mm import Learner, ParspError
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.model.blocks import Slice
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.protection import damped, drift, tiles
from parsp_mm.protection.damped import DampedLayer, DampedUpdate, Directions
from parsp_mm.protection.deltas import merged
from parsp_mm.protection.tiles import Moment
from parsp_mm.store.audit import audit_run
from parsp_mm.store.folder import RunFolder
from parsp_mm.training.session import Session


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer_on(matrix, rank=6, sketch=None):
    """With the old inputs' moment, as the directions saw it."""
    new, old = noise(rank, matrix.columns), noise(200, matrix.columns, seed=1)
    felt, columns = Moment.of(noise(9, matrix.rows, seed=2)), torch.arange(matrix.columns)
    directions = Directions.find(new, Moment.of(old), [felt], rank, 0, columns, 6)
    ridge = damped.RIDGE * new.square().sum() / matrix.columns * torch.eye(matrix.columns)
    return DampedLayer(Slice(matrix, 1, columns), directions, sketch, 0.3), old.T @ old + ridge


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("side", [50, 17])
def test_the_directions_are_generalised_eigenvectors_within_their_columns(side, stride, monkeypatch):
    monkeypatch.setattr(tiles, "WIDEST_TILE", side)
    new, old = noise(12, 50), noise(90, 50, seed=1) * torch.linspace(0.1, 3, 50)
    is_kept = torch.arange(50)[:, None] // side == torch.arange(50) // side
    wanted, against = new.T @ new, old.T @ old * is_kept + damped.RIDGE * new.square().sum() / 50 * torch.eye(50)
    within = (one[::stride, ::stride].double() for one in (wanted, against))
    gains = torch.tensor(scipy.linalg.eigh(*within, eigvals_only=True)).flip(0)[:8].float()
    found = Directions.find(new, Moment.of(old), [Moment.of(old)], 8, 0, torch.arange(0, 50, stride), 3)
    assert not found.vectors[:, torch.arange(50) % stride > 0].any()
    torch.testing.assert_close(found.old_shares, 1 / (3 + gains), atol=1e-4, rtol=1e-3)
    for moment, energies in ((against, found.old_shares), (wanted, 1 - 3 * found.old_shares)):
        torch.testing.assert_close(found.vectors @ moment @ found.vectors.T, energies.diag(), atol=1e-3, rtol=0)


def test_the_penalty_is_the_change_weighed_by_both_moments():
    layer, inputs = layer_on(tiny.adapter().blocks[-1].output)
    felt = noise(9, 48, seed=2)
    gradients = felt.T @ felt / felt.square().sum() + damped.EVEN * torch.eye(48) / 48
    layer.free.data = noise(48, 6, seed=3)
    change, penalty = layer.delta().dense(), DampedUpdate([layer], 7.0, 1.0).penalty()
    assert penalty.item() == pytest.approx(7 * float((gradients @ change @ inputs @ change.T).trace()), rel=5e-3)
    torch.testing.assert_close(7 * layer.slope(), torch.autograd.grad(penalty, layer.free)[0])


@pytest.mark.parametrize("bound", [0.1, 1e6])
def test_an_update_is_shrunk_to_the_bound_on_the_step_that_it_moves_most(bound):
    sketch = noise(80, 3, 4, seed=4) * torch.tensor([1.0, 3.0, 2.0])[:, None]
    layer, _ = layer_on(tiny.adapter().blocks[-1].output, sketch=sketch)

    def moved():
        return [float((layer.delta().dense() @ sketch[:, step]).norm()) for step in range(3)]

    layer.free.data = noise(48, 6, seed=3)
    before = moved()
    DampedUpdate([layer], 1.0, bound).keep_within_bound()
    assert moved() == pytest.approx([one * min(1, bound / max(before)) for one in before], rel=5e-3)
    assert max(moved()) <= bound


def test_a_columns_gain_is_what_its_change_does_to_new_inputs_over_old_ones(monkeypatch):
    monkeypatch.setattr(tiles, "WIDEST_TILE", 17)
    new, old = noise(12, 50), noise(90, 50, seed=1) * torch.linspace(0.1, 3, 50)
    ridge = damped.RIDGE * new.square().sum() / 50
    naive = [(new @ change).square().sum() / ((old @ change).square().sum() + ridge) for change in torch.eye(50)]
    torch.testing.assert_close(damped.gains(new, Moment.of(old)).float(), torch.stack(naive))


@pytest.mark.parametrize("mask", ["attribution", "random"])
def test_a_task_changes_only_the_columns_of_its_share_of_units(mask):
    model = tiny.model()
    model.model.layers[-1].mlp.up_proj.weight.data[:40] *= 1e-3
    learner = Learner(model, tiny.tokenizer(), method={"layer_share": 1, "region_share": 0.5, "mask": mask})
    blocks = learner._course.backbone.blocks
    before = [block.output.weight.values.clone() for block in blocks]
    learner.learn(tiny.task("colours"))
    region = learner._course.record.tasks[0].region
    for block, old in zip(blocks, before, strict=True):
        changed = (block.output.weight.values != old).any(dim=0).nonzero()[:, 0].tolist()
        assert len(region[block.key]) == block.units // 2
        assert changed
        assert set(changed) <= set(block.columns_of(region[block.key]).tolist())
    assert (region[blocks[-1].key] == list(range(40, 80))) == (mask == "attribution")


def test_what_is_merged_is_what_was_trained():
    course, tokens = tiny.learner(method={})._course, torch.tensor([[5, 80, 91]])
    model, session = course.backbone.model, Session(course, tiny.task("colours"))
    with torch.no_grad():
        before = model(tokens).logits
        for one in session.parameters:
            one.copy_(0.003 * noise(*one.shape))
        trained, deltas = model(tokens).logits, session.update.deltas()
        session.discard()
        with merged(course.backbone.weights, deltas, keep=False):
            assert (model(tokens).logits - trained).norm() < 2e-3 * (trained - before).norm()


def test_a_run_stores_its_regions_as_bits_and_exports_as_an_adapter(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder)
    for name, rows in (("colours", 4), ("animals", 16)):
        learner.learn(tiny.task(name, rows))
    learner.save(run := tmp_path / "run")
    regions = [task.region for task in learner._course.record.tasks]
    masks = [{key: hex(sum(2**unit for unit in own)) for key, own in region.items()} for region in regions]
    assert [task["region"] for task in json.loads((run / "run.json").read_text())["tasks"]] == masks
    assert [task.region for task in RunFolder.open(run).record.tasks] == regions
    assert audit_run(run).failures == []
    learner.export(tmp_path / "adapter", lora=True, rank=64)
    served, tokens = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter"), torch.tensor([[5, 80, 91]])
    torch.testing.assert_close(served(tokens).logits, learner.model(tokens).logits, atol=1e-3, rtol=1e-3)


def test_drift_is_the_divergence_from_the_base(monkeypatch):
    base, other = tiny.adapter(), tiny.adapter()
    other.blocks[-1].output.weight.values.mul_(1.5)
    monkeypatch.setattr(drift, "ANSWER_TOKENS", 6)
    stored = drift.base_answers(base, packaged_prompts("drift")[:3])
    parts, terms = stored["tokens"].split(stored["lengths"].sum(dim=1).tolist()), []
    for tokens, (start, _) in zip(parts, stored["lengths"], strict=True):
        before, after = (one.model(tokens[None, :-1]).logits[0, start - 1 :].log_softmax(1) for one in (base, other))
        terms += (before.exp() * (before - after)).sum(dim=1).tolist()
    exact = sum(terms) / len(terms)
    assert drift.drift(base, stored) == pytest.approx({"text": 0}, abs=1e-6)
    assert 0.9 * exact < drift.drift(other, stored)["text"] <= exact + 1e-6


def test_no_update_passes_the_bound_and_the_audit_holds_it_to_that(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, method={"max_disturbance": 0.01})
    learner.learn(tiny.task("colours"))
    task = learner._course.record.tasks[0]
    assert 0.0099 < (moved := max(task.disturbance.values())) <= 0.01
    learner.save(tmp_path)
    assert (audit_run(tmp_path).promises, audit_run(tmp_path).failures) == (("region", "bounded disturbance"), [])
    task.method["max_disturbance"] = 0.005
    learner.save(tmp_path)
    assert f"it disturbs the model's own conversations by {moved:.3g}" in audit_run(tmp_path).failures[0]


@pytest.mark.parametrize("key", [{"rank": 127}, {"optimiser": "sgd"}, {"sparsity": 0.05}])
def test_no_key_chooses_the_projection_in_silence(key):
    with pytest.raises(ParspError, match=f"method.{min(key)} is a key of projection: hard"):
        tiny.learner(method=key)
    assert tiny.learner(method=key | {"projection": "hard"})._course.method.projection == "hard"


def test_no_key_is_ignored(parsp, config):
    with pytest.raises(ParspError, match="max_disturbance is a key of projection: damped"):
        tiny.learner(method={"projection": "hard", "max_disturbance": 0.123})
    with pytest.raises(ParspError, match="weight_decay has no effect"):
        tiny.learner().configure(training={"weight_decay": 0.1})
    assert "is a key of projection: hard" in parsp("run", config, "--dry-run", "--set", "method.rank=4").err


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_it_learns_on_other_layouts(family):
    learner, task = tiny.learner(family, method={}), tiny.task("colours", metric="nll")
    before = learner.evaluate(task)
    assert learner.learn(task)["colours"] < before
    assert learner.results["drift"][0] > 0


def test_another_trainers_gradients_carry_the_penalty():
    with Session(tiny.learner(method={})._course, tiny.task("colours")) as session:
        for parameter in session.parameters:
            torch.nn.init.normal_(parameter, std=0.01)
        expected = torch.autograd.grad(session.update.penalty(), session.parameters)
        session.hand_over()
        sum(0 * parameter.sum() for parameter in session.parameters).backward()
        torch.testing.assert_close(
            [parameter.grad for parameter in session.parameters], list(expected), atol=0, rtol=1e-4
        )


@pytest.mark.parametrize("seed", range(5))
def test_a_few_calibration_rows_hold_each_answer_in_its_share(seed):
    answers = [1] * 40 + [2] * 10 + [3] * 10 + list(range(100, 140))
    rows = [Encoded.of((at,), (answer,)) for at, answer in enumerate(answers)]
    chosen = across_answers(rows + rows[-1:] * 50, 10, seed)
    assert Counter(min(row.targets[0], 100) for row in chosen) == {1: 4, 2: 1, 3: 1, 100: 4}
    assert across_answers(rows + rows, 100, seed) == rows
