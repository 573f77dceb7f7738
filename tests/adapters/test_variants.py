"""Checkpoints of one model type that are laid out in different ways."""

import pytest

import tiny
from parsp_mm import check_adapter

MAMBA = {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16, "residual_multiplier": 1.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_neox", {"use_parallel_residual": False}), ("granitemoehybrid", MAMBA | EXPERTS)],
)
def test_a_variant_passes_the_whole_check(family, changes):
    assert len(check_adapter(tiny.model(family, **changes), tiny.tokenizer())) == 8


def test_mamba_layers_offer_their_ffn_and_share_no_prefixes():
    hybrid = tiny.adapter("granitemoehybrid", **MAMBA)
    assert [block.key for block in hybrid.blocks] == ["0.ffn", "1.attention", "1.ffn", "2.ffn"]
    assert not hybrid.can_share(8)
    assert tiny.adapter("granitemoehybrid").can_share(8)
