"""What PaRSP is compared with. Importing one registers it."""

from parsp_mm.methods.baselines import data, full, gpcns, lora, osf, projection, rehearsal, trgp

__all__ = ["data", "full", "gpcns", "lora", "osf", "projection", "rehearsal", "trgp"]
