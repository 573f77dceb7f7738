import pytest
import torch

import tiny
from parsp_mm import Example
from parsp_mm.model.batches import Encoded
from parsp_mm.model.lens import Lens
from parsp_mm.protection.attribution import Attribution, scored_targets
from parsp_mm.protection.region import attributed_region


@torch.no_grad()
def naive_scores(model, rows, layer_number, kind):
    """Eq. 3 as written: for each example and unit, the model's own norm and head on `h + v`."""
    family = model.config.model_type
    if family == "gpt2":
        layer, norm = model.transformer.h[layer_number], model.transformer.ln_f
        projection, before = (layer.mlp.c_proj, layer.ln_2) if kind == "ffn" else (layer.attn.c_proj, layer.ln_1)
        matrix = projection.weight.T
    else:
        layer, norm = model.model.layers[layer_number], model.model.norm
        ffn_norm = layer.pre_feedforward_layernorm if family == "gemma2" else layer.post_attention_layernorm
        projection, before = (
            (layer.mlp.down_proj, ffn_norm) if kind == "ffn" else (layer.self_attn.o_proj, layer.input_layernorm)
        )
        matrix = projection.weight
    width = 1 if kind == "ffn" else matrix.shape[1] // 4

    def log_probability(vector, target):
        logits = model.lm_head(norm(vector))
        return (5 * torch.tanh(logits / 5) if family == "gemma2" else logits).log_softmax(-1)[target]

    scores, seen = torch.zeros(matrix.shape[1] // width), {}
    for row in rows:
        with (
            before.register_forward_pre_hook(lambda _, args: seen.update(h=args[0][0, -1])),
            projection.register_forward_pre_hook(lambda _, args: seen.update(a=args[0][0, -1])),
        ):
            model(torch.tensor([row.prompt]))
        for unit in range(len(scores)):
            own = slice(unit * width, (unit + 1) * width)
            added = matrix[:, own] @ seen["a"][own]
            if family == "gemma2":
                post = layer.post_feedforward_layernorm if kind == "ffn" else layer.post_attention_layernorm
                added = (1 + post.weight) * added / ((matrix @ seen["a"]).square().mean() + post.eps).sqrt()
            scores[unit] += log_probability(seen["h"] + added, row.targets[0]) - log_probability(
                seen["h"], row.targets[0]
            )
    return scores / len(rows)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_exact_scores_match_naive_equation_3(family):
    adapter = tiny.adapter(family)
    rows = tiny.encoded(adapter, count=5)
    attribution = Attribution.measure(adapter, rows)
    for block in adapter.blocks:
        expected = naive_scores(adapter.model, rows, block.layer, block.kind)
        torch.testing.assert_close(attribution.exact(block, range(block.units)), expected, atol=2e-5, rtol=1e-3)


def test_the_screen_is_the_limit_of_the_exact_score_for_small_units():
    adapter = tiny.adapter()
    block = adapter.blocks[-1]
    block.output.weight.values.mul_(0.02)
    attribution = Attribution.measure(adapter, tiny.encoded(adapter))
    exact = attribution.exact(block, range(block.units))
    assert (attribution.screen(block) - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(
    ("norm", "cap"), [(torch.nn.RMSNorm, None), (torch.nn.LayerNorm, None), (torch.nn.RMSNorm, 2.0)]
)
def test_the_lens_gives_the_gradient_of_plain_autograd(norm, cap):
    torch.manual_seed(0)
    norm, head = norm(16, eps=1e-5), torch.nn.Linear(16, 700)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    residual, targets = torch.randn(9, 16, requires_grad=True), torch.randint(700, (9,))
    logits = 3 * head(norm(residual))
    chances = (cap * torch.tanh(logits / cap) if cap else logits).log_softmax(1)[range(9), targets]
    (expected,) = torch.autograd.grad(chances.sum(), residual)
    found = Lens.build(norm, head, 3.0, cap).gradient(residual, targets)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_rescoring_near_the_cut_gives_the_exact_units():
    adapter = tiny.adapter()
    attribution = Attribution.measure(adapter, tiny.encoded(adapter, count=16))
    region = attributed_region(adapter, attribution, 0.15, exact=False)
    for block in (block for block in adapter.blocks if block.key in region):
        best = attribution.exact(block, range(block.units)).topk(len(region[block.key])).indices
        assert region[block.key] == sorted(best.tolist())


def test_scores_do_not_depend_on_padding_or_shared_prefixes():
    adapter = tiny.adapter()
    rows = [adapter.encode(Example("the cat " * count, "pet wild"[count:])) for count in range(1, 5)]
    shared = Attribution.measure(adapter, rows, 2).screen(adapter.blocks[-1])
    adapter.shares_prefixes = False
    torch.testing.assert_close(Attribution.measure(adapter, rows, 2).screen(adapter.blocks[-1]), shared)


def test_what_follows_the_scored_targets_is_not_computed_and_would_change_nothing(monkeypatch):
    adapter = tiny.adapter("llama")
    rows = [Encoded.of((3, 4, 5 + at), (9, 10 + at, 20, 21, 22, 2)) for at in range(3)]
    assert rows[1].up_to(3).targets == (9, 11, 20)
    cut = Attribution.measure(adapter, rows, 2)
    monkeypatch.setattr(Encoded, "up_to", lambda row, _: row)
    whole = Attribution.measure(adapter, rows, 2)
    for block in adapter.blocks:
        torch.testing.assert_close(cut.screen(block), whole.screen(block))


@pytest.mark.parametrize(
    ("answers", "count", "expected"),
    [
        ([(5, 0), (6, 0)], 1, [[0], [0]]),
        ([(9, 9, 5, 0), (9, 9, 6, 7, 0)], 1, [[2], [2]]),
        ([(9, 0), (9, 6, 0)], 1, [[0], [1]]),
        ([(9, 5, 0), (9, 5, 0)], 1, [[0], [0]]),
        ([(5, 0), (6, 7, 8, 0)], 2, [[0], [0, 1]]),
    ],
)
def test_the_first_target_that_differs_is_scored_and_never_the_end_token(answers, count, expected):
    assert [list(at) for at in scored_targets([Encoded.of((1,), answer) for answer in answers], count)] == expected
