import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from parsp_mm import ParspError
from parsp_mm.protection.region import random_region, region_size, region_slices, select

ADAPTER = tiny.adapter(num_hidden_layers=8)


def in_order(block, _):
    return list(range(block.units))


def layers(region, kind):
    return {int(key.split(".")[0]) for key in region if key.endswith(kind)}


@given(st.floats(0.002, 1.0), st.integers(0, 100))
def test_sparsity_is_an_upper_bound_met_closely(sparsity, seed):
    freed = sum(
        int(part.mask().expand_as(part.matrix.weight.values).sum())
        for part in region_slices(ADAPTER, random_region(ADAPTER, sparsity, seed))
    )
    total = sum(weight.numel() for weight in ADAPTER.model.model.layers.parameters() if weight.dim() == 2)
    one_head_with_keys_and_values = 4 * 12 * 48
    assert sparsity * total - one_head_with_keys_and_values <= freed <= sparsity * total


def test_the_best_layers_are_chosen():
    region = select(ADAPTER, {block: float(block.layer) for block in ADAPTER.blocks}, in_order, 0.25)
    assert layers(region, "ffn") == layers(region, "attention") == {4, 5, 6, 7}


def test_negative_layers_are_passed_over_while_others_can_fill_the_budget():
    scores = {block: block.layer - 4.5 for block in ADAPTER.blocks}
    assert layers(select(ADAPTER, scores, in_order, 0.25), "ffn") == {5, 6, 7}
    assert layers(select(ADAPTER, scores, in_order, 0.45), "ffn") == {4, 5, 6, 7}


@pytest.mark.parametrize("tied", [True, False])
def test_layer_0_is_left_out_under_tied_embeddings(tied):
    adapter = tiny.adapter(tie_word_embeddings=tied)
    region = select(adapter, {block: 9.0 - block.layer for block in adapter.blocks}, in_order, 0.1)
    assert (0 in layers(region, "ffn")) != tied


def test_keys_and_values_are_freed_only_by_their_whole_group():
    attention = ADAPTER.blocks[0]
    assert [part.matrix.key for part in attention.slices([1, 2])] == ["0.attn_in.0", "0.attn_out.0"]
    freed = {part.matrix.key: part.index.tolist() for part in attention.slices([1, 2, 3])}
    assert freed["0.attn_in.1"] == freed["0.attn_in.2"] == list(range(12, 24))
    assert freed["0.attn_in.0"] == freed["0.attn_out.0"] == list(range(12, 48))


def test_an_empty_region_is_an_error():
    with pytest.raises(ParspError, match="too small for even one neuron"):
        random_region(ADAPTER, 1e-6, 0)


@pytest.mark.parametrize(("sparsity", "wanted"), [(0.125, {0, 1}), (0.25, {0, 1, 2, 3}), (0.9, set(range(8)))])
def test_a_region_in_the_lowest_layers_ignores_their_scores_and_meets_its_budget(sparsity, wanted):
    region = select(ADAPTER, {block: block.layer - 4.5 for block in ADAPTER.blocks}, in_order, sparsity, lowest=True)
    assert layers(region, "ffn") == layers(region, "attention") == wanted
    assert region_size(ADAPTER, region) / ADAPTER.size == pytest.approx(sparsity, abs=0.005)


def test_a_cost_on_depth_trades_score_for_a_higher_floor_at_the_same_size():
    adapter = tiny.adapter(num_hidden_layers=8)
    scores = {block: [0, 10, 1, 1, 9, 1, 10, 2][block.layer] for block in adapter.blocks}
    regions = [select(adapter, scores, lambda block, _: list(range(block.units)), 0.0625, cost) for cost in (0, 0.2, 5)]
    assert [{int(key.partition(".")[0]) for key in region} for region in regions] == [{1, 6}, {4, 6}, {6, 7}]
    assert len({region_size(adapter, region) for region in regions}) == 1
