"""The objective of rows whose answer is a box, in any model whose picture is a grid of tokens."""

import math
from collections.abc import Sequence

from torch import Tensor

from parsp_mm.hashing import sample
from parsp_mm.model.batches import Batch, Encoded, sent
from parsp_mm.model.blocks import Block
from parsp_mm.model.vision_adapter import VisionAdapter
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.region import Region
from parsp_mm.protection.updates import Update
from parsp_mm.registry import objectives

from .looking import graded_losses, looking_loss, watch
from .maps import map_targets, with_decoy
from .taught_heads import looking_heads, matching_gains, taught_region, writes_maps
from .trimming import trim_matching

# Heads take this long to learn where to look, unless there are so few rows that they would be learned by heart.
MAP_STEPS, MOST_MAP_EPOCHS = 192, 15
ROWS_FOR_TRIMMING = 256


@objectives.register("boxes")
class Boxes(Objective):
    reaches_prompts = True

    @property
    def _can_watch(self) -> bool:
        """Only a pass over a tree of tokens shows where heads attend."""
        adapter = self.backbone.adapter
        return isinstance(adapter, VisionAdapter) and adapter.has_grid and self.backbone.can_share(1)

    def suits(self, rows: Sequence[Encoded]) -> bool:
        return self.weight > 0 and self._can_watch and any(row.focus for row in rows)

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return [with_decoy(self.backbone, row) for row in rows]

    def loss(self, batch: Batch, handicaps: Tensor) -> Tensor:
        if not self.suits(batch.rows):
            return super().loss(batch, handicaps)
        is_watched = watch(self.backbone, batch)
        losses = graded_losses(self.backbone, batch, handicaps)
        loss = (losses * sent(batch.weights, losses.device)).sum()
        return loss + self.weight * looking_loss(self.backbone, batch) if is_watched else loss

    def least_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        # Not any: a few old rows that are replayed do not make a task one of maps.
        has_maps = 2 * sum(bool(map_targets(self.backbone, row)) for row in rows) > len(rows)
        return min(MOST_MAP_EPOCHS, math.ceil(MAP_STEPS / steps_per_epoch)) if has_maps else 1

    def units(self, most: float = 1.0) -> Region:
        return taught_region(self.backbone, most) if self._can_watch else {}

    def blocks(self) -> Sequence[Block]:
        units = self.units()
        taught = [block.layer for block in self.backbone.blocks if block.key in units]
        return [block for block in self.backbone.blocks if taught and block.layer >= min(taught)]

    def lowest_layer(self) -> int:
        return min((block.layer for block in looking_heads(self.backbone)), default=0) * writes_maps(self.backbone)

    def gains(self) -> dict[str, Tensor]:
        return matching_gains(self.backbone)

    def finish(self, update: Update, rows: Sequence[Encoded], seed: int) -> None:
        trim_matching(self.backbone, update, sample([row for row in rows if row.focus], ROWS_FOR_TRIMMING, seed))
