"""Llamas of any shape with random weights, and rows of random words for them. Nothing is downloaded."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from parsp_mm import Example, Task

from .harness import Figures

TINY: Figures = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}
LLAMA_8B: Figures = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
WORDS = [f"w{number}" for number in range(997)]


def random_llama(shape: Figures) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerFast]:
    pieces = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", "<s>", "</s>", *WORDS])}, "?"))
    pieces.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", pad_token="</s>")
    has_gpu, config = torch.cuda.is_available(), transformers.LlamaConfig(**shape, max_position_embeddings=2**15)
    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if has_gpu else "float32")
    return model.eval(), tokenizer


def random_task(rows: int, shared_words: int, own_words: int) -> Task:
    generator = random.Random(0)

    def words(count: int) -> str:
        return " ".join(generator.choices(WORDS, k=count))

    return Task("random", [Example(words(own_words), words(2)) for _ in range(rows)], instruction=words(shared_words))
