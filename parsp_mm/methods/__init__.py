"""The built-in methods. Importing one registers it."""

from parsp_mm.methods import data, full, gpcns, lora, osf, parsp, projection, rehearsal, trgp

__all__ = ["data", "full", "gpcns", "lora", "osf", "parsp", "projection", "rehearsal", "trgp"]
