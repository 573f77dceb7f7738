import json

import pytest
import scipy.linalg
import torch
from torch.nn.functional import normalize

import tiny
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.hashing import digest
from parsp_mm.protection import sensitivity
from parsp_mm.protection.deltas import merged
from parsp_mm.protection.moments import Moments
from parsp_mm.training.session import Session

SOURCE = "1.attn_out"


def empty():
    return Moments(rows=99, positions=None, layer_share=0.3, is_wide=True, holds_outputs=True)


def labels(name="labels", count=16, **settings):
    return Task(name, [Example(f"{name} {at}", str(at % 3)) for at in range(count)], **settings)


def naive_moment(backbone, rows):
    """One row at a time, through the model's own forward pass."""
    outputs, units = [], []
    module = backbone.layouts[1].blocks[0].output.module
    with module.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad_())):
        for row in dict.fromkeys(rows):
            logits = backbone.model(torch.tensor([row.inputs])).logits[0, list(row.predicting)]
            is_target = torch.arange(logits.shape[1]) == torch.tensor(row.targets)[:, None]
            leads = logits[is_target] - logits.masked_fill(is_target, -torch.inf).logsumexp(1)
            (gradient,) = torch.autograd.grad(leads.sum(), outputs[-1])
            units.append(normalize(gradient[0, list(row.predicting)], dim=1))
    units = torch.cat(units)
    return units.T @ units / len(units)


def felt_moment(memory):
    factor = memory.tensors[f"{SOURCE}.felt"]
    return factor @ factor.T


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_the_steering_is_the_inverse_root_of_the_gradients_moment(shares_prefixes, monkeypatch):
    backbone = tiny.adapter()
    backbone.shares_prefixes = shares_prefixes
    tasks = [tiny.encoded(backbone, name, 10) for name in ("colours", "animals")]
    monkeypatch.setattr(sensitivity, "POSITIONS_PER_PASS", 2 * max(row.length for rows in tasks for row in rows))
    memory = empty().remember(backbone, tasks[0], 0).remember(backbone, tasks[1], 0)
    moment = sum(naive_moment(backbone, rows) for rows in tasks)
    torch.testing.assert_close(felt_moment(memory), moment, atol=1e-4, rtol=1e-3)

    steering, identity = memory.steering(SOURCE), torch.eye(len(moment))
    root = scipy.linalg.sqrtm((identity + moment * len(moment) / len(tasks)).double().numpy())
    found = identity - steering.held.T @ steering.shares.diag() @ steering.held
    torch.testing.assert_close(found, torch.tensor(root).inverse().float(), atol=1e-3, rtol=0)


def test_rows_too_long_for_a_pass_are_left_out(monkeypatch):
    backbone = tiny.adapter()
    short, long = (backbone.encode(Example("red " * count, "blue")) for count in (1, 20))
    monkeypatch.setattr(sensitivity, "POSITIONS_PER_PASS", short.length)
    memory = empty().remember(backbone, [long], 0)
    assert not memory.steering(SOURCE).shares.any()
    memory = memory.remember(backbone, [short, long], 0)
    torch.testing.assert_close(felt_moment(memory), naive_moment(backbone, [short]), atol=1e-4, rtol=1e-3)


def test_long_answers_are_sampled_and_weigh_as_much_as_short_ones(monkeypatch):
    backbone = tiny.adapter()
    monkeypatch.setattr(sensitivity, "MOST_GRADIENTS", 5)
    factor = empty().remember(backbone, tiny.encoded(backbone, "colours", 10), 0).tensors[f"{SOURCE}.felt"]
    assert (factor.shape[1], float(factor.square().sum())) == (5, pytest.approx(1))


def test_remembering_leaves_a_trainable_model_as_it_was():
    backbone = tiny.adapter()
    backbone.model.requires_grad_(True)
    empty().remember(backbone, tiny.encoded(backbone, "colours", 4), 0)
    assert all(one.requires_grad and one.grad is None for one in backbone.model.parameters())


def test_what_is_merged_is_what_was_trained():
    course, tokens = tiny.learner(method={"max_disturbance": 9})._course, torch.tensor([[5, 80, 91]])
    model, session = course.backbone.model, Session(course, labels())
    with torch.no_grad():
        before = model(tokens).logits
        for one in session.parameters:
            # Of rank 1, so that none of it is cut.
            one.copy_(0.1 * torch.linspace(-1, 1, len(one)).outer(torch.ones(one.shape[1])))
        trained, deltas = model(tokens).logits, session.update.deltas()
        session.discard()
        assert not torch.allclose(trained, before, atol=1e-2)
        with merged(course.backbone.weights, deltas, keep=False):
            torch.testing.assert_close(model(tokens).logits, trained, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("task", "method", "expected"),
    [
        (labels(), {}, True),
        (labels(), {"hold_outputs": False}, False),
        (labels(count=4), {}, False),
        (labels(corrects=True), {"breadth": "wide"}, False),
    ],
)
def test_only_a_wide_task_that_corrects_nothing_is_steered(task, method, expected):
    session = Session(tiny.learner(method=method)._course, task)
    session.discard()
    assert {bool(layer.held_shares.any()) for layer in session.update.layers} == {expected}


def test_a_run_that_recorded_no_such_key_goes_on_without_it(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, method={"hold_outputs": False})
    learner.learn(labels())
    learner.save(tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["seal"], stored["setup"]["method"]["hold_outputs"], stored["tasks"][0]["method"]["hold_outputs"]
    stored["format"] = 4
    stored["setup"]["training"]["round_each_task"] = False
    (tmp_path / "run.json").write_text(json.dumps(dict(stored, seal=digest(stored))))
    learner = Learner.load(tmp_path)
    learner.learn(labels("more"))
    assert learner._course.memory().steering(SOURCE) is None
    with pytest.raises(ParspError, match="hold_outputs cannot change"):
        learner._course.change({"hold_outputs": True}, {})
