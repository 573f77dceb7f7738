"""What PaRSP is compared with. Importing one registers it."""

from parsp_mm.methods.baselines import (
    cgp,
    data,
    fs_dgpm,
    full,
    gpcns,
    keep_lora,
    kl_lora,
    lora,
    o_lora,
    osf,
    projection,
    rehearsal,
    trgp,
)

__all__ = [
    "cgp",
    "data",
    "fs_dgpm",
    "full",
    "gpcns",
    "keep_lora",
    "kl_lora",
    "lora",
    "o_lora",
    "osf",
    "projection",
    "rehearsal",
    "trgp",
]
