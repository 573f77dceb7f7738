from dataclasses import replace
from fractions import Fraction

import pytest
import torch

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.protection.deltas import Delta, from_tensors, merged, to_tensors
from parsp_mm.protection.layers import NullSpaceLayer
from parsp_mm.protection.promises import merge_and_measure
from parsp_mm.protection.region import random_region, region_slices
from parsp_mm.protection.updates import ConstrainedUpdate, RectifiedUpdate, attached

IDS = torch.arange(3, 23)[None]


def random_basis(width, rank=4):
    return torch.linalg.qr(torch.randn(width, rank, generator=torch.Generator().manual_seed(width))).Q


@pytest.mark.parametrize("memory", ["bounded", "dense"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_old_examples_that_are_wholly_remembered_keep_their_logits(family, memory):
    def drift(null_space):
        model = tiny.model(family, hidden_size=256, num_attention_heads=2)
        method = {"sparsity": 0.5, "lr": 3e-3, "memory": memory, "memory_positions": None, "null_space": null_space}
        method["projection"] = "hard"
        learner = Learner(model, tiny.tokenizer(), method=method)
        old = Task("old", [Example("red", "warm"), Example("the ship", "big")])
        rows = [torch.tensor([row["input_ids"][:-1]]) for row in learner.encode(old)]
        learner.protect(old)
        with torch.no_grad():
            before = [model(row).logits for row in rows]
        new = tiny.task("animals", metric="nll")
        assert learner.evaluate(new) > learner.learn(new)["animals"] + 1
        with torch.no_grad():
            return max(
                float((model(row).logits - logits).abs().max()) for row, logits in zip(rows, before, strict=True)
            )

    assert drift(null_space=True) <= 1e-4
    assert drift(null_space=False) > 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_no_optimiser_can_leave_the_region_or_the_null_space(family, optimiser):
    adapter = tiny.adapter(family)
    slices = region_slices(adapter, random_region(adapter, 0.4, 0))
    bases = {part.matrix.key: random_basis(part.shape[1]) for part in slices}
    before = {key: weight.values.clone() for key, weight in adapter.weights.items()}
    update = ConstrainedUpdate([NullSpaceLayer(part, bases.get(part.matrix.key)) for part in slices])
    with attached(adapter, update, 0):
        stepper = optimiser(adapter.model.parameters(), lr=1e-2, weight_decay=0.5)
        for _ in range(5):
            adapter.model(IDS, labels=IDS).loss.backward()
            stepper.step()
            stepper.zero_grad()
        unmerged, deltas = adapter.model(IDS).logits, update.deltas()
    with merged(adapter.weights, deltas):
        torch.testing.assert_close(adapter.model(IDS).logits, unmerged, atol=1e-4, rtol=0)
    for part in slices:
        moved = part.matrix.weight.values - before.pop(part.matrix.key)
        inside = moved.index_select(part.axis, part.index)
        assert moved.count_nonzero() == inside.count_nonzero() > 0
        assert (inside @ bases[part.matrix.key]).norm() < 1e-4 * inside.norm()
    assert all(torch.equal(values, adapter.weights[key].values) for key, values in before.items())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_papers_hooks_give_equation_5(family):
    adapter = tiny.adapter(family)
    slices = region_slices(adapter, random_region(adapter, 0.4, 0))
    bases = {part.matrix.key: random_basis(part.matrix.columns) for part in slices}

    def gradients():
        adapter.model.zero_grad()
        adapter.model(IDS, labels=IDS).loss.backward()
        found = [part.matrix.weight.parameter.grad.clone() for part in slices]
        return [gradient.T if family == "gpt2" else gradient for gradient in found]

    raw = gradients()
    with attached(adapter, RectifiedUpdate(adapter, slices, bases), 0):
        rectified = gradients()
    for part, gradient, found in zip(slices, raw, rectified, strict=True):
        mask = torch.zeros_like(gradient).index_fill(part.axis, part.index, 1)
        basis = bases[part.matrix.key]
        torch.testing.assert_close(found, (gradient * mask) @ (torch.eye(len(basis)) - basis @ basis.T))


def test_broken_promises_are_measured_by_how_much():
    adapter = tiny.adapter()
    values = torch.zeros(48, 80)
    values[0, 0], values[0, 1] = 3.0, 4.0
    delta = Delta(values=values, basis=torch.eye(80)[:, :1])
    measured = merge_and_measure(adapter, {"1.mlp_out.0": delta}, {"1.ffn": [0]})
    assert measured.entries_outside == 1
    assert (measured.delta, measured.outside, measured.worst_leak) == pytest.approx((5, 4, 0.6))


@pytest.mark.parametrize("is_factored", [True, False])
def test_a_deltas_norm_and_product_are_those_of_its_matrix(is_factored):
    generator = torch.Generator().manual_seed(0)
    left, values, inputs = (torch.randn(shape, generator=generator) for shape in [(7, 3), (3, 5), (5, 2)])
    delta = Delta(left=left, values=values) if is_factored else Delta(values=left @ values)
    assert delta.norm() == pytest.approx(float((left @ values).norm()), rel=1e-5)
    torch.testing.assert_close(delta.times(inputs), left @ values @ inputs)


def test_a_factored_delta_has_the_bits_of_its_terms_added_in_order(monkeypatch):
    monkeypatch.setattr("parsp_mm.protection.deltas.CACHED_ENTRIES", 15)
    generator = torch.Generator().manual_seed(0)
    left, values = torch.randn(7, 9, generator=generator), torch.randn(9, 5, generator=generator)
    expected = sum(left.numpy()[:, [term]] * values.numpy()[[term]] for term in range(9))
    assert Delta(left=left, values=values).dense().tolist() == expected.tolist()


def test_factors_in_16_bits_are_summed_exactly_and_rounded_once(monkeypatch):
    monkeypatch.setattr("parsp_mm.protection.deltas.ENTRIES_AT_ONCE", 15)
    generator = torch.Generator().manual_seed(0)
    left, values = ((torch.randn(shape, generator=generator) / 9).half().float() for shape in [(7, 40), (40, 5)])
    exact = [
        [
            float(sum(Fraction(a) * Fraction(b) for a, b in zip(row, column, strict=True)))
            for column in values.T.tolist()
        ]
        for row in left.tolist()
    ]
    (stored,) = from_tensors(to_tensors({"key": Delta(left=left, values=values, is_rounded_once=True)})).values()
    assert stored.dense().tolist() == torch.tensor(exact).tolist() != Delta(left=left, values=values).dense().tolist()


@pytest.mark.parametrize("factor", [1024, 0.3])
def test_factors_whose_sums_would_not_be_exact_are_added_in_order(factor):
    generator = torch.Generator().manual_seed(0)
    left, values = ((torch.randn(shape, generator=generator) / 9).half().float() for shape in [(7, 40), (40, 5)])
    plain = Delta(left=left * factor, values=values)
    assert replace(plain, is_rounded_once=True).dense().tolist() == plain.dense().tolist()
