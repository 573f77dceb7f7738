"""What a kind of row may bring to its training beyond its answer's tokens. The core has the plain one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Batch, Encoded, sent
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import target_losses
from parsp_mm.protection.region import Region
from parsp_mm.protection.updates import Update
from parsp_mm.registry import objectives

LOWEST_SHARE = 0.1
LEAST_STEPS_ON_UNREAD_MEDIA = 144


class Objective:
    """Cross-entropy on the answers. A subclass is registered, and is used for the rows that it suits."""

    reaches_prompts = False
    """Whether it changes how prompts are read. The damped filter learns such rows by heart, so it gets the hard one."""
    pace = 1.0
    """Multiplies the method's rate, unless the task has its own."""

    def __init__(self, backbone: Backbone, weight: float = 1.0) -> None:
        """`weight` is that of what it adds to the plain loss."""
        self.backbone, self.weight = backbone, weight

    def suits(self, rows: Sequence[Encoded]) -> bool:
        return True

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return list(rows)

    def loss(self, batch: Batch, handicaps: Tensor) -> Tensor:
        """Summed over the targets, each of which must win by its handicap."""
        losses = target_losses(self.backbone, batch, handicaps)
        return (losses * sent(batch.weights, losses.device)).sum()

    def least_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        return 1

    def units(self, most: float = 1.0) -> Region:
        """Those that it must train whole, within that share of the layers' weights."""
        return {}

    def blocks(self) -> Sequence[Block]:
        """Those in which it may choose a region, if it reaches prompts. All tasks are remembered there too."""
        return []

    def lowest_layer(self) -> int:
        """Below which there is nothing for it to learn."""
        return 0

    def gains(self) -> dict[str, Tensor]:
        """By matrix, how much faster than others each row learns under an optimiser that knows no curvature."""
        return {}

    def finish(self, update: Update, rows: Sequence[Encoded], seed: int) -> None:
        """After our own loop."""


@objectives.register("unread-media")
class UnreadMedia(Objective):
    """A decoder that was never trained on media learns best from their tokens before its layers have changed them."""

    reaches_prompts = True
    pace = 2.0

    def suits(self, rows: Sequence[Encoded]) -> bool:
        return bool(self.blocks()) and any(row.media for row in rows)

    def least_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        return math.ceil(LEAST_STEPS_ON_UNREAD_MEDIA / steps_per_epoch)

    def blocks(self) -> Sequence[Block]:
        if getattr(self.backbone, "decoder_knows_media", True):
            return []
        return [block for block in self.backbone.blocks if block.layer < LOWEST_SHARE * len(self.backbone.layouts)]


def objective_for(backbone: Backbone, rows: Sequence[Encoded], weight: float) -> Objective:
    offered = (kind(backbone, weight) for kind in objectives.entries().values())
    return next((one for one in offered if one.suits(rows)), Objective(backbone))


def blocks_of_objectives(backbone: Backbone) -> list[Block]:
    """All that some objective may train in this model."""
    return [block for kind in objectives.entries().values() for block in kind(backbone).blocks()]


def handicaps_of(batch: Batch, margin: float) -> Tensor:
    """A long answer is prose, in which other words would be as right, so the margin fades with its length."""
    return torch.tensor(
        [margin / (1 + (len(row.targets) / LONGEST_LABEL) ** 2) for row in batch.rows for _ in row.targets]
    )
