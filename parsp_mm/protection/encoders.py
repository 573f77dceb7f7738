"""Attribution and remembering in towers and projectors, whose positions are not the decoder's."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.console import progress
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block
from parsp_mm.model.losses import target_losses
from parsp_mm.protection.sources import drawn_from

# Each takes a pass through a tower, and for attribution a backward one.
MOST_ROWS = 64


def _with_media(rows: Sequence[Encoded], seed: int) -> list[Encoded]:
    return sample(list({row.media_key: row for row in rows if row.media}.values()), MOST_ROWS, seed)


def encoder_scores(backbone: Backbone, rows: Sequence[Encoded]) -> dict[Block, Tensor]:
    """For each input of each layer that runs: how far silencing it would move a row's loss, to first order."""
    scores: dict[Block, Tensor] = {}

    def watch(gates: dict[Block, Tensor], block: Block, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        gate = gates.setdefault(block, torch.ones(block.units, device=args[0].device, requires_grad=True))
        return args[0] * gate.to(args[0].dtype)

    for row in progress(rows, "scoring encoders"):
        gates: dict[Block, Tensor] = {}
        with ExitStack() as hooks, torch.enable_grad():
            for block in backbone.encoder_blocks:
                hooks.enter_context(block.output.module.register_forward_pre_hook(partial(watch, gates, block)))
            with backbone.batch([row]) as batch:
                loss = target_losses(backbone, batch).sum()
                gradients = torch.autograd.grad(loss, list(gates.values()), allow_unused=True) if gates else ()
        for block, gradient in zip(gates, gradients, strict=True):
            if gradient is not None:
                scores[block] = gradient.abs().cpu() + scores.get(block, 0)
    return scores


def encoder_region(backbone: Backbone, rows: Sequence[Encoded], sparsity: float, seed: int) -> dict[str, list[int]]:
    """As in the decoder, the share of layers and the share of units within them are equal."""
    scores, share = encoder_scores(backbone, _with_media(rows, seed)), math.sqrt(sparsity)
    best = sorted(scores, key=lambda block: -float(scores[block].sum()))[: math.ceil(share * len(scores))]
    return {block.key: sorted(scores[block].topk(math.ceil(share * block.units)).indices.tolist()) for block in best}


@torch.no_grad()
def encoder_inputs(backbone: Backbone, rows: Sequence[Encoded], count: int | None, seed: int) -> dict[str, Tensor]:
    """By source, about `count` of the vectors that it reads, with energy 1 in all; zeros if it never runs."""
    rows, generator = _with_media(rows, seed), torch.Generator().manual_seed(seed)
    found = {block: [torch.zeros(1, block.units)] for block in backbone.encoder_blocks}

    def keep(block: Block, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        some = drawn_from(block.output.read(args[0]), count and math.ceil(count / len(rows)), generator)
        found[block].append(normalize(some, dim=1))

    with ExitStack() as hooks:
        for block in found:
            hooks.enter_context(block.output.module.register_forward_pre_hook(partial(keep, block)))
        for row in progress(rows, "remembering encoders"):
            # Making a batch runs the encoders.
            with backbone.batch([row]):
                pass
    joined = {block.output.source: torch.cat(parts) for block, parts in found.items()}
    return {source: vectors / vectors.norm().clamp(min=1) for source, vectors in joined.items()}
