"""The directions of a matrix's output that earlier answers feel most, and how a new task is kept from writing them.

Where old tasks have trained the layers above, a small change in such a direction can switch their answers off.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, across_answers, common_start
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import target_losses
from parsp_mm.protection.updates import freeze

KEPT_DIRECTIONS = 256
FEWEST_ROWS, ROW_SHARE = 32, 1 / 3
# A pass keeps its activations, with no checkpointing. A longer row is left out.
POSITIONS_PER_PASS = 1024
MOST_GRADIENTS = 1024
# With so large a handicap, a token's loss has the gradient of its lead, however sure the model is.
HANDICAP = 1000.0
# A direction costs twice as much once it has one part in this many of the energy.
PARTS = 576
# Makes up for the learning that the held directions no longer do.
GAIN = 1.4


@dataclass(frozen=True)
class Steering:
    """The map `I - held^T diag(shares) held` of what a task writes."""

    held: Tensor
    """[directions, width], orthonormal."""
    shares: Tensor

    @classmethod
    def away_from(cls, factor: Tensor, tasks: int) -> "Steering":
        """The inverse root of `I + S / even`, where `S = factor factor^T` and the factor's columns are orthogonal."""
        even = tasks / min(PARTS, len(factor))
        return cls(normalize(factor, dim=0).T.contiguous(), 1 - (1 + factor.square().sum(dim=0) / even).rsqrt())


def felt_directions(
    backbone: Backbone, blocks: Sequence[Block], rows: Sequence[Encoded], seed: int
) -> dict[Block, Tensor]:
    """[positions, width]: at answer positions, the gradient of the answer's lead by each block's output.

    All are equally long, and a block's have an energy of 1 between them.
    """
    short = [row for row in rows if row.length <= POSITIONS_PER_PASS]
    chosen = across_answers(short, max(FEWEST_ROWS, round(ROW_SHARE * len(short))), seed)
    targets, generator = sum(len(row.targets) for row in chosen), torch.Generator().manual_seed(seed)
    wanted = torch.randperm(targets, generator=generator) < MOST_GRADIENTS
    found = {block: torch.zeros(int(wanted.sum()), block.output.rows) for block in blocks}
    filled = 0
    for group in progress(list(_passes(backbone, chosen)), "taking gradients"):
        own, wanted = wanted.tensor_split([sum(len(row.targets) for row in group)])
        for block, gradients in zip(blocks, _lead_gradients(backbone, blocks, group), strict=True):
            found[block][filled : filled + int(own.sum())] = normalize(gradients[own], dim=1)
        filled += int(own.sum())
    return {block: units.div_(max(1, filled) ** 0.5) for block, units in found.items()}


def _passes(backbone: Backbone, rows: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    is_tree = backbone.can_share(POSITIONS_PER_PASS, rows)
    shared = common_start(row.prompt[:-1] for row in rows) if rows and is_tree else 0
    group: list[Encoded] = []
    for row in sorted(rows, key=lambda row: row.length):
        if shared + (len(group) + 1) * (row.length - shared) > POSITIONS_PER_PASS:
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _lead_gradients(backbone: Backbone, blocks: Sequence[Block], rows: Sequence[Encoded]) -> list[Tensor]:
    probes: dict[Block, Tensor] = {}

    def probe(block: Block, _: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> Tensor:
        probes[block] = torch.zeros_like(output, requires_grad=True)
        return output + probes[block]

    with ExitStack() as undo, torch.enable_grad(), backbone.batch(rows) as batch:
        freeze(backbone.model, undo)
        for block in blocks:
            undo.enter_context(block.output.module.register_forward_hook(partial(probe, block)))
        loss = target_losses(backbone, batch, torch.full(batch.targets.shape, HANDICAP)).sum()
        gradients = torch.autograd.grad(loss, [probes[block] for block in blocks])
    return [one.flatten(0, -2)[batch.answer_positions.to(one.device)].float().cpu() for one in gradients]
