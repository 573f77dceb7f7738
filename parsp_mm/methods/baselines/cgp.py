"""Class gradient projection (Chen et al. 2022), without its optional contrastive loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from parsp_mm.errors import require
from parsp_mm.methods.baselines.projection import Gpm
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.sources import sampled_patches
from parsp_mm.protection.spans import Seen, State
from parsp_mm.registry import register_method


@register_method("cgp")
@dataclass(frozen=True, kw_only=True)
class Cgp(Gpm):
    """GPM, but each class must be covered up to the threshold by itself. Classes that look alike count as one."""

    similarity: float = 0.5
    """The cosine between two classes' prototypes above which they look alike."""

    def check(self, backbone: Backbone) -> None:
        require(backbone.task_heads is not None, "cgp needs a classifier, since it keeps directions for each class")

    def grouped(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> list[Sequence[Encoded]]:
        ordered = sorted(rows, key=lambda row: row.targets)
        classes = [list(own) for _, own in groupby(ordered, lambda row: row.targets)]
        last = backbone.matrices[-1].source
        means = torch.stack(
            [sampled_patches(backbone, own, self.memory_positions, seed, last)[last].mean(0) for own in classes]
        )
        # About their common mean: after a ReLU, any two would look alike.
        prototypes = normalize(means - means.mean(dim=0))
        count, group_of = connected_components((prototypes @ prototypes.T > self.similarity).numpy())
        return [
            [row for own, at in zip(classes, group_of, strict=True) if at == group for row in own]
            for group in range(count)
        ]

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        found = dict(state)
        for inputs in seen.groups:
            found = super().absorb(found, replace(seen, inputs=inputs))
        return found
