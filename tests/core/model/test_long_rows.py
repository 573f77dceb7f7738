import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import tiny
from parsp_mm.model import losses, products, regrouping
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import decode_from_drafts, decode_plainly
from parsp_mm.model.packing import TokenTree
from parsp_mm.model.products import large_linears, through_onednn
from parsp_mm.model.quantised import plain_values

BACKBONE = tiny.adapter()


def rows_sharing(shapes):
    generator = random.Random(0)
    prefix = generator.choices(range(3, 300), k=max(shared for shared, _ in shapes))
    return [
        Encoded.of(prefix[:shared] + generator.choices(range(3, 300), k=own), generator.choices(range(3, 300), k=2))
        for shared, own in shapes
    ]


def loss_and_gradient(backbone, rows, *, plain):
    with backbone.batch(rows, plain=plain) as batch:
        found = losses.target_losses(backbone, batch)
        return found, *torch.autograd.grad(found.sum(), backbone.matrices[1].weight.parameter)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([0, 3, 40, 70]), st.integers(1, 50)), min_size=1, max_size=5))
def test_every_way_of_attending_gives_the_plain_losses_gradients_and_answers(shapes):
    rows = rows_sharing(shapes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regrouping, "MOST_QUERIES", 16)
        patch.setattr(regrouping, "MOST_MASKED", 0)
        found, expected = (loss_and_gradient(BACKBONE, rows, plain=plain) for plain in (False, True))
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
        with torch.no_grad():
            assert decode_from_drafts(BACKBONE, rows, 3) == decode_plainly(BACKBONE, rows, 3)


@pytest.mark.parametrize(("shared", "own"), [(2000, 12), (0, 2000), (2000, 2500)])
def test_what_attention_keeps_is_linear_in_the_tokens(shared, own):
    inputs, _ = TokenTree(torch.device("cpu")).grow([row.inputs for row in rows_sharing([(shared, own)] * 16)])
    kept = [part for part in inputs["regrouping"].parts if not part.is_computed_twice]
    assert sum(part.keys.numel() for part in kept) <= 2 * inputs["input_ids"].numel()
    assert all(part.visible() is None for part in kept)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_loss_in_chunks_is_the_whole_loss(family, monkeypatch):
    backbone = tiny.adapter(family)
    rows = tiny.encoded(backbone)
    with backbone.batch(rows, plain=True) as batch:
        whole = cross_entropy(backbone.logits(batch.inputs, batch.answer_positions), batch.targets, reduction="none")
        expected = whole, *torch.autograd.grad(whole.sum(), backbone.matrices[1].weight.parameter)
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 5 * tiny.VOCABULARY)
    torch.testing.assert_close(loss_and_gradient(backbone, rows, plain=False), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_the_faster_product_is_a_linear_layer_forwards_and_backwards(dtype, tolerance, monkeypatch):
    monkeypatch.setattr("parsp_mm.model.products.has_bfloat16", lambda: False)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 300, dtype=dtype), torch.randn(2, 7, 256, dtype=dtype, requires_grad=True)

    def run():
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])

    with through_onednn(large_linears(layer)):
        assert ("forward" in vars(layer)) == torch.backends.mkldnn.is_available()
        found = run()
    torch.testing.assert_close(found, run(), atol=tolerance, rtol=tolerance)
    assert "forward" not in vars(layer)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_the_faster_product_of_a_quantised_layer_is_that_of_bitsandbytes(dtype, tolerance, monkeypatch):
    from bitsandbytes.nn import Linear4bit

    monkeypatch.setattr("parsp_mm.model.products.has_bfloat16", lambda: False)
    torch.manual_seed(0)
    layer = Linear4bit(256, 320, compute_dtype=dtype, quant_type="nf4").to(dtype).to("cpu")
    inputs, unpackings = torch.randn(2, 7, 256, dtype=dtype, requires_grad=True), []

    def run():
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, layer.bias])

    monkeypatch.setattr(products, "plain_values", lambda weight: unpackings.append(1) or plain_values(weight))
    with through_onednn(large_linears(layer)):
        found = run()
    assert len(unpackings) == 2 * torch.backends.mkldnn.is_available()
    torch.testing.assert_close(found, run(), atol=tolerance, rtol=tolerance)
