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
LABELS, WORDS_OF_A_LABEL, TEST_ROWS = 14, 8, 100


def random_llama(shape: Figures) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerFast]:
    words = ["?", "<s>", "</s>", *(f"w{number}" for number in range(shape["vocab_size"] - 3))]
    pieces = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    pieces.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", pad_token="</s>")
    has_gpu, config = torch.cuda.is_available(), transformers.LlamaConfig(**shape, max_position_embeddings=2**15)
    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if has_gpu else "float32")
    return model.eval(), tokenizer


def random_task(rows: int, shared_words: int, own_words: int, answer_words: int = 2, seed: int = 0) -> Task:
    """It can be learned: half of a prompt's words belong to its label, which its answer begins with."""
    generator = random.Random(seed)
    labels = [generator.sample(WORDS, WORDS_OF_A_LABEL) for _ in range(LABELS)]

    def example(own: list[str]) -> Example:
        prompt = [generator.choice(generator.choice([own, WORDS])) for _ in range(own_words)]
        return Example(" ".join(prompt), " ".join(own[:2] + generator.choices(WORDS, k=answer_words - 2)))

    train, test = ([example(labels[at % LABELS]) for at in range(count)] for count in (rows, TEST_ROWS))
    return Task(f"random-{seed}", train, test, instruction=" ".join(generator.choices(WORDS, k=shared_words)))
