"""Attribution for the damped projection: what a matrix can gain for each unit of disturbance."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from parsp_mm.console import progress
from parsp_mm.model.batches import Encoded, across_answers
from parsp_mm.protection.damped import DampedLayer
from parsp_mm.protection.objectives import Objective, handicaps_of
from parsp_mm.protection.observing import POSITIONS_PER_PASS
from parsp_mm.protection.updates import ConstrainedUpdate, attached


def held_out_gains(
    objective: Objective, layers: Sequence[DampedLayer], rows: Sequence[Encoded], margin: float, seed: int
) -> list[float]:
    """For each layer, the share of a step on half of the rows that lowers the loss of the other half, to first order.

    A layer that can only learn rows by heart has a large gradient too, but its halves do not agree. The gain itself
    would favour the lowest layers, whose steps are merely amplified more.
    """
    backbone = objective.backbone
    is_kept = backbone.kept_prompts is not None and backbone.kept_prompts.holds(rows)
    positions = sum(row.answer_length if is_kept else row.length for row in rows)
    count = max(2, POSITIONS_PER_PASS * len(rows) // positions)
    some = sorted(across_answers(rows, count, seed), key=lambda row: row.targets)
    halves: list[Sequence[Tensor]] = []
    with attached(backbone, ConstrainedUpdate(layers), seed) as parameters, torch.enable_grad():
        for half in progress([some[::2], some[1::2] or some], "attributing"):
            with backbone.mixing_types(), backbone.batch(half) as batch:
                loss = objective.loss(batch, handicaps_of(batch, margin))
                halves.append(torch.autograd.grad(loss, parameters, materialize_grads=True))
    pairs = zip(*halves, strict=True)
    return [float(cosine_similarity(one.flatten(), other.flatten(), dim=0, eps=1e-20)) for one, other in pairs]
