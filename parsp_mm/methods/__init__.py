"""The built-in methods. Importing one registers it."""

from parsp_mm.methods import full, lora, parsp

__all__ = ["full", "lora", "parsp"]
