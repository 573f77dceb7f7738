"""Real transformers classes with tiny random configs, and toy tasks for them."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from parsp_mm import Example, Learner, Task
from parsp_mm.model.loading import bind, choose_adapter

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
WORDS = {
    "colours": {"red": "warm", "orange": "warm", "blue": "cold", "green": "cold"},
    "animals": {"cat": "pet", "dog": "pet", "wolf": "wild", "bear": "wild"},
    "sizes": {"ant": "small", "bee": "small", "whale": "big", "ship": "big"},
}
FILLERS = ["the", "a", "one", "this", "that", "some", "my", "your"]
VOCABULARY = 400
# The default method, let loose: a random model has no abilities to build on, and learns only by large changes.
METHOD = {"name": "parsp", "lr": 1e-2, "stiffness": 1, "max_disturbance": 1}
HARD = {"name": "parsp", "projection": "hard", "sparsity": 0.3, "rank": 12, "lr": 1e-2}

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "initializer_range": 0.1,
}
WIDE_HEADS = SHAPE | {"head_dim": 16}
GEMMA = WIDE_HEADS | {"final_logit_softcapping": 5.0, "query_pre_attn_scalar": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
HYBRID = WIDE_HEADS | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID_MOE = {key: value for key, value in (HYBRID | SHARED_EXPERT).items() if key != "intermediate_size"}
NO_GROUPS = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
GEMMA4 = WIDE_HEADS | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 1}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 12}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
GEMMA4_UNIFIED = WIDE_HEADS | {"global_head_dim": 16, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
GRANITE4 = {"shared_intermediate_size": 80, "num_local_experts": 0, "num_experts_per_tok": 0, "logits_scaling": 1.5}
GRANITE4 |= {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "residual_multiplier": 0.6}
GRANITE4 |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "attention_multiplier": 0.25}
TOWER = {"hidden_size": 16, "intermediate_size": 32}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 16}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}

CONFIGS = {
    "llama": SHAPE,
    "mistral": SHAPE,
    "qwen2": SHAPE,
    "qwen3": WIDE_HEADS,
    "qwen2_moe": SHAPE | SHARED_EXPERT,
    "qwen3_moe": WIDE_HEADS | EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_next": HYBRID | SHARED_EXPERT,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_5": {"text_config": HYBRID, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"text_config": HYBRID_MOE, "vision_config": QWEN_TOWER},
    "mixtral": SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
    "olmoe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma3": {"text_config": GEMMA, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}},
    "olmo2": SHAPE,
    "olmo3": SHAPE,
    "glm4": WIDE_HEADS,
    "gpt_oss": WIDE_HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
    "deepseek_v3": NO_GROUPS | LATENT | {"moe_intermediate_size": 64, "first_k_dense_replace": 1},
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "granite": SHAPE | {"residual_multiplier": 0.6, "logits_scaling": 1.5, "embedding_multiplier": 2.0},
    "phi3": SHAPE,
    "gpt2": {key: value for key, value in NO_GROUPS.items() if key != "intermediate_size"} | {"n_inner": 80},
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "gemma4_unified": {"text_config": GEMMA4_UNIFIED},
    "granitemoehybrid": SHAPE | GRANITE4,
    "gpt_neox": NO_GROUPS,
    # Families that the project does not ship.
    "persimmon": NO_GROUPS,
    "starcoder2": SHAPE,
    "helium": SHAPE | {"head_dim": 12},
    "bert": NO_GROUPS,
}


@cache
def _tokenizer_json():
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    texts = [
        f"user\nassistant\n{row.prompt}\n{row.answer} {row.answer}" for name in WORDS for row in examples(name, 64)
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<eos>", "<s>", "<end>"]
    pieces.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    )
    return pieces.to_str()


def tokenizer(template=TEMPLATE):
    pieces = Tokenizer.from_str(_tokenizer_json())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="<eos>", pad_token="<eos>", bos_token="<s>", chat_template=template
    )


def model(family="llama", seed=0, **changes):
    """Norm gains and biases are random and the head is large, or swapped norms and a missed cap would go unseen."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family] | changes)))
    torch.manual_seed(seed)
    auto_class = "AutoModelForMaskedLM" if family == "bert" else choose_adapter("auto", config).auto_class
    built = getattr(transformers, auto_class).from_config(config).eval()
    with torch.no_grad():
        for name, weight in built.named_parameters():
            if weight.dim() == 1 and "linear_attn" not in name:
                weight += 0.2 * torch.randn_like(weight)
        for name, buffer in built.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.fill_(0.8)
        built.get_output_embeddings().weight *= 3
    return built


def save(folder, family="llama", **changes):
    model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def adapter(family="llama", **changes):
    return bind("auto", model(family, **changes), tokenizer())


def learner(family="llama", *, method=None, training=None, **settings):
    method = METHOD if method is None else method
    return Learner(model(family), tokenizer(), method=method, training=training or {"epochs": 2}, **settings)


def examples(name, count, seed=0):
    generator = random.Random(seed)
    pairs = list(WORDS[name].items())
    return [
        Example(f"{name}: {' '.join(generator.choices(FILLERS, k=generator.randint(1, 4)))} {word}", answer)
        for word, answer in (pairs[index % len(pairs)] for index in range(count))
    ]


def task(name, rows=16, **settings):
    return Task(name, examples(name, rows), examples(name, 8, seed=1), **settings)


def encoded(fitted, name="colours", count=6):
    return [fitted.encode(example) for example in examples(name, count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row.to_dict()) + "\n" for row in rows))


def weights(of):
    return {name: weight.detach().clone() for name, weight in of.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def hooks(of):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    on_modules = sum(len(getattr(module, kind)) for module in of.modules() for kind in kinds)
    return on_modules + sum(len(weight._backward_hooks or ()) for weight in of.parameters())
