"""Teach a coverage map, so that each digit follows from its own token of the picture.

Given the true digits so far, a model would learn to continue their rectangle, and at inference would continue its own
mistakes. So in training it reads the digits of a decoy, while the row's `focus` holds the true ones.
"""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from parsp_mm.data.media.coverage import FULL, CoverageMap
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded

# Of the hump that a digit's chances are drawn to, and the weight of that pull.
HUMP_SPREAD, HUMP_WEIGHT = 1.2, 3.0
# A map's errors are divided by its mass plus the floor, and multiplied by the usual sum of the two.
MASS_FLOOR, USUAL_MASS = 0.15, 0.6


def digit_tokens(backbone: Backbone) -> list[int]:
    return [backbone.prompter.tokenizer.convert_tokens_to_ids(str(digit)) or 0 for digit in range(FULL + 1)]


def bell(centres: Tensor, spread: float) -> Tensor:
    """[*centres, digits], as logarithms."""
    digits = torch.arange(FULL + 1, device=centres.device)
    return (-((digits - centres[..., None]) ** 2) / (2 * spread**2)).log_softmax(dim=-1)


def map_targets(backbone: Backbone, row: Encoded) -> list[int]:
    """Which of the row's targets are the digits of a map, if any are."""
    if not (row.focus and isinstance(convention := backbone.grounding, CoverageMap)):
        return []
    require(
        convention.side**2 == len(row.focus),
        f"the adapter's `grounding` maps {convention.side**2} cells, and its `grid` has {len(row.focus)}",
    )
    digits = digit_tokens(backbone)
    found = [at for at, token in enumerate(row.targets) if token in digits]
    return found if len(found) == len(row.focus) else []


def with_decoy(backbone: Backbone, row: Encoded) -> Encoded:
    """A noisy blob somewhere, as a model's own maps are."""
    if not (targets := map_targets(backbone, row)):
        return row
    generator, side = random.Random(derive_seed(0, row.tokens)), math.isqrt(len(targets))
    x, y, width, height = (generator.uniform(0.1, 0.9) * side for _ in range(4))
    peak, tokens, digits = generator.uniform(0.5, 1.5) * FULL, list(row.tokens), digit_tokens(backbone)
    for cell, target in enumerate(targets):
        distance = math.hypot((cell % side + 0.5 - x) / width, (cell // side + 0.5 - y) / height)
        value = peak * math.exp(-4 * distance**2) + generator.gauss(0, 1)
        tokens[row.predicting[target] + 1] = digits[min(FULL, max(0, round(value)))]
    return replace(row, tokens=tuple(tokens))


def map_losses(log_chances: Tensor, coverage: Tensor) -> Tensor:
    """Given [maps, cells, digits]: the squared error of each expected digit, and a pull to one hump around it.

    Cross-entropy would leave an unsure model with humps at 0 and 9, and greedy decoding would write one of those.
    As in the Dice loss, errors are relative to their map's mass, so that small objects count too.
    """
    expected = (log_chances.softmax(dim=-1) * torch.arange(FULL + 1, device=log_chances.device)).sum(dim=-1)
    hump = bell(expected.detach(), HUMP_SPREAD)
    divergence = (hump.exp() * (hump - log_chances)).sum(dim=-1)
    mass = ((expected / FULL) ** 2 + coverage**2).mean(dim=-1, keepdim=True)
    errors = (expected - FULL * coverage) ** 2 / (2 * HUMP_SPREAD**2)
    return errors * USUAL_MASS / (mass + MASS_FLOOR) + HUMP_WEIGHT * divergence
