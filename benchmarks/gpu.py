"""A step at Llama-3.1-8B's shape, on random weights. It downloads nothing."""

import random

import torch
import transformers

from parsp_mm.model.batches import Encoded
from parsp_mm.model.loading import bind

from .harness import Figures, Results, peak_gib
from .parts import compare_steps

LLAMA_8B: Figures = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def step_at_8b(rows: int = 16) -> Results:
    if not torch.cuda.is_available():
        yield {"skipped": "no CUDA device"}
        return
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**LLAMA_8B), dtype=torch.bfloat16
        )
    generator = random.Random(0)
    prefix, *rests = (tuple(generator.choices(range(100_000), k=128)) for _ in range(rows + 1))
    some = [Encoded.of(prefix + rest[:-3], rest[-3:]) for rest in rests]
    with torch.autocast("cuda", torch.bfloat16):
        found = next(compare_steps(bind("auto", model.eval(), None), some, 5))
    yield found | {"peak GiB": peak_gib()}
