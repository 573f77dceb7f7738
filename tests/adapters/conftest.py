import tiny

GRANITE4 = {"shared_intermediate_size": 80, "num_local_experts": 0, "num_experts_per_tok": 0, "logits_scaling": 1.5}
GRANITE4 |= {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "residual_multiplier": 0.6}
GRANITE4 |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "attention_multiplier": 0.25}

tiny.CONFIGS |= {"granitemoehybrid": tiny.SHAPE | GRANITE4, "persimmon": tiny.NO_GROUPS}
