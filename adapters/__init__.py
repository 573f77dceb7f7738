"""One small file per model family. Importing one registers it."""

from . import (
    flm_audio,
    gemma,
    gpt2,
    joined_speech,
    llama,
    llava,
    mixtral,
    phi3,
    qwen,
    qwen_audio,
    qwen_vl,
    robobrain,
    small_convnets,
    smolvlm,
    timm_classifiers,
)

__all__ = [
    "flm_audio",
    "gemma",
    "gpt2",
    "joined_speech",
    "llama",
    "llava",
    "mixtral",
    "phi3",
    "qwen",
    "qwen_audio",
    "qwen_vl",
    "robobrain",
    "small_convnets",
    "smolvlm",
    "timm_classifiers",
]
