"""One small file per model family. Importing one registers it."""

from . import gemma, gpt2, llama, phi3, qwen

__all__ = ["gemma", "gpt2", "llama", "phi3", "qwen"]
