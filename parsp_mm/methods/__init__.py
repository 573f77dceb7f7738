"""The built-in methods. Importing one registers it."""

from parsp_mm.methods import data, full, lora, osf, parsp

__all__ = ["data", "full", "lora", "osf", "parsp"]
