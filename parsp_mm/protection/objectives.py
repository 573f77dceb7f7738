"""What a kind of row may bring to its training beyond its answer's tokens. The core has the plain one."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import pad

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Batch, Encoded, across_answers, sent
from parsp_mm.model.blocks import Block, Matrix
from parsp_mm.model.losses import log_chances, target_losses
from parsp_mm.model.requests import Requests
from parsp_mm.protection.drift import divergence
from parsp_mm.protection.region import Region
from parsp_mm.protection.updates import Update
from parsp_mm.registry import objectives

ROWS_FOR_OPENINGS = 64
LOWEST_SHARE = 0.1
LEAST_STEPS_ON_UNREAD_MEDIA = 144


class Objective:
    """Cross-entropy on the answers. A subclass is registered, and is used for the rows that it suits."""

    reaches_prompts = False
    """Whether it changes how prompts are read. The damped filter learns such rows by heart, so it gets the hard one."""
    memorises = False
    """Whether its rows are to be recalled, and not generalised from. They then need all directions of all blocks."""
    pace = 1.0
    """Multiplies the method's rate, unless the task has its own."""

    def __init__(self, backbone: Backbone, weight: float = 1.0) -> None:
        """`weight` is that of what it adds to the plain loss."""
        self.backbone, self.weight = backbone, weight

    def suits(self, rows: Sequence[Encoded]) -> bool:
        return True

    def is_needed(self, rows: Sequence[Encoded]) -> bool:
        """Of rows that it suits, by the model as it is before them."""
        return True

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return list(rows)

    def as_remembered(self, rows: Sequence[Encoded]) -> list[Encoded]:
        return list(rows)

    def made_up(self, rows: Sequence[Encoded], seed: int) -> list[Encoded]:
        """Rehearsed beside the rows as they are trained."""
        return []

    def held(self, rows: Sequence[Encoded]) -> list[Encoded]:
        """Rows whose inputs count as old for this task."""
        return []

    def openings(self, rows: Sequence[Encoded]) -> list[str]:
        """How requests begin that could be taken for the task's. Words that only one row has are its own secret."""
        requests = Requests(self.backbone).short(across_answers(list(dict.fromkeys(rows)), ROWS_FOR_OPENINGS, 0))
        starts = [(words[0], " ".join(words[:2])) for one in requests if len(words := one.text.split()) > 2]
        counts = Counter(chain(*starts))
        return [both if counts[both] > 1 else first for first, both in starts if counts[first] > 1]

    def loss(self, batch: Batch, handicaps: Tensor) -> Tensor:
        """Summed over the targets, each of which must win by its handicap."""
        has_held = any(row.held for row in batch.rows)
        losses = (_losses_with_held if has_held else target_losses)(self.backbone, batch, handicaps)
        return (losses * sent(batch.weights, losses.device)).sum()

    def least_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        return 1

    def units(self, most: float = 1.0) -> Region:
        """Those that it must train whole, within that share of the layers' weights."""
        return {}

    def blocks(self) -> Sequence[Block]:
        """Those in which it chooses a region, in place of the upper ones. All tasks are remembered there too."""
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


objectives.register("plain")(Objective)


def objective_for(backbone: Backbone, rows: Sequence[Encoded], name: str = "auto", weight: float = 1.0) -> Objective:
    kinds = [kind for kind in objectives.entries().values() if kind is not Objective and not backbone.task_heads]
    suited = (one for kind in kinds if (one := kind(backbone, weight)).suits(rows))
    found: Objective = next(suited, Objective(backbone)) if name == "auto" else objectives.get(name)(backbone, weight)
    return found


def matrices_of_objectives(backbone: Backbone) -> list[Matrix]:
    """All whose inputs some objective needs remembered in this model."""
    found: list[Matrix] = []
    for objective in (kind(backbone) for kind in objectives.entries().values()):
        blocks = objective.blocks()
        found += readers(blocks).values() if objective.reaches_prompts else [block.output for block in blocks]
    return found


def readers(blocks: Sequence[Block]) -> dict[str, Matrix]:
    """By input, the matrix under which it is remembered."""
    return {matrix.source: matrix for block in blocks for matrix in block.matrices}


def _losses_with_held(backbone: Backbone, batch: Batch, handicaps: Tensor) -> Tensor:
    """A held row's loss is its divergence from the chances that it had."""
    is_held = torch.tensor([bool(row.held) for row in batch.rows for _ in row.targets])
    likeliest, before = map(torch.cat, zip(*(row.held for row in batch.rows if row.held), strict=True))
    tokens = batch.targets[:, None].repeat(1, likeliest.shape[1]).index_put((is_held,), likeliest)
    now = log_chances(backbone, batch, tokens, pad((handicaps * ~is_held)[:, None], (0, tokens.shape[1] - 1)))
    held = sent(is_held.nonzero()[:, 0], now.device)
    return (-now[:, 0]).index_put((held,), divergence(sent(before, now.device), now[held]))


def handicaps_of(batch: Batch, margin: float) -> Tensor:
    """A long answer is prose, in which other words would be as right, so the margin fades with its length."""
    return torch.tensor(
        [margin / (1 + (len(row.targets) / LONGEST_LABEL) ** 2) for row in batch.rows for _ in row.targets]
    )
