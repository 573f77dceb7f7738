"""What rows put into some matrices, and how much their answers feel what those matrices write."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, across_answers, common_start
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.losses import target_losses
from parsp_mm.model.room import put_aside
from parsp_mm.model.tracing import Trace
from parsp_mm.protection.updates import freeze

# A backward pass keeps its activations, with no checkpointing.
POSITIONS_PER_PASS = 512
# With so large a handicap, a token's loss has the gradient of its lead, however sure the model is.
HANDICAP = 1000.0


@dataclass(frozen=True)
class Activity:
    """Of one matrix. Each input is scaled by the length of the gradient at its output, so that a change of the matrix
    times these vectors is in nats. The moment of each set is a mean over the rows' targets.
    """

    answers: Tensor
    """At the positions that predict a target, or that name a fact's subject."""
    prompts: Tensor
    """At the others, but for those that all rows begin with."""
    shared: Tensor
    gradients: Tensor
    """At the answers' outputs. All are equally long, and they have an energy of 1 between them."""

    @classmethod
    def joined(cls, parts: Sequence["Activity"]) -> "Activity":
        return cls(*map(torch.cat, zip(*(vars(one).values() for one in parts), strict=True)))


def leads(backbone: Backbone, batch: Batch) -> Tensor:
    """The sum of the targets' leads over the other tokens, with signs at random so that no two add up."""
    losses = target_losses(backbone, batch, torch.full(batch.targets.shape, HANDICAP))
    signs = torch.randn(len(losses), generator=torch.Generator().manual_seed(len(losses))).sign()
    return losses @ signs.to(losses)


def answer_inputs(
    backbone: Backbone, matrices: Sequence[Matrix], rows: Sequence[Encoded], positions: int | None, seed: int
) -> dict[Matrix, Tensor]:
    """This rank's matrices' inputs at so many of the positions that an update reads."""
    places = [(index, at) for index, row in enumerate(rows) for at in row.keyed]
    wanted: list[list[int]] = [[] for _ in rows]
    for index, at in random.Random(seed).sample(places, min(len(places), positions or len(places))):
        wanted[index].append(at)
    own, found = ranks.share_of_layers(matrices), Trace(sum(map(len, wanted)), is_on_host=False)
    passes = [used for group in backbone.passes(rows) if (used := [index for index in group if wanted[index]])]
    for group in progress(passes, "observing"):
        with backbone.batch([rows[index] for index in group]) as batch:
            found.record(backbone, batch, batch.locate([wanted[index] for index in group]), [m.module for m in own])
    return {matrix: found.inputs[matrix.module] for matrix in own}


def observe(
    backbone: Backbone,
    inputs: dict[Matrix, Tensor],
    matrices: Sequence[Matrix],
    rows: Sequence[Encoded],
    seed: int,
    passes: int = 1,
) -> Iterator[tuple[Matrix, Activity]]:
    """Weigh the answers' inputs, and add the prompts', by that many backward passes over a few of the rows.

    Each matrix's is made when it is asked for, on the device that does its algebra.
    """
    parts: dict[Matrix, list[list[Tensor]]] = {matrix: [] for matrix in inputs}
    for group in _few(backbone, rows, passes, seed):
        # Sharded ranks must all make the same backward pass, so each probes every matrix.
        for matrix, found in _backward(backbone, matrices, group):
            if matrix in parts:
                parts[matrix].append([put_aside(one.float()) for one in found])
    for matrix in list(parts):
        device, sides = matrix.weight.algebra_device, zip(*parts.pop(matrix), strict=True)
        gradients, prompts, shared = (torch.cat([one.to(device) for one in some]) for some in sides)
        keys, root = inputs[matrix].to(device), len(gradients) ** 0.5
        is_finite = all(one.isfinite().all() for one in (keys, gradients, prompts, shared))
        require(is_finite, f"the activations at '{matrix.key}' are not finite; lower the learning rate")
        answers = keys * (gradients.norm() / root / len(keys) ** 0.5)
        yield matrix, Activity(answers, prompts / root, shared / root, normalize(gradients, dim=1) / root)


def _few(backbone: Backbone, rows: Sequence[Encoded], passes: int, seed: int) -> list[list[Encoded]]:
    """Rows of all answers, as many as fit. A long one ends where its pass is full."""
    is_tree = backbone.can_share(POSITIONS_PER_PASS, rows)
    shared = common_start(row.prompt[:-1] for row in rows) * is_tree
    rows = [row.up_to(max(1, sum(at - shared < POSITIONS_PER_PASS for at in row.predicting))) for row in rows]
    count = max(1, POSITIONS_PER_PASS * len(rows) // sum(row.length - shared for row in rows))
    chosen = across_answers(rows, count * passes, seed)
    return [chosen[start::passes] for start in range(min(passes, len(chosen)))]


def _backward(
    backbone: Backbone, matrices: Sequence[Matrix], rows: Sequence[Encoded]
) -> Iterator[tuple[Matrix, tuple[Tensor, Tensor, Tensor]]]:
    """For each matrix: the gradients at the answers, and the weighted inputs of the prompts and of their start."""
    seen: dict[Matrix, tuple[Tensor, Tensor]] = {}

    def probe(matrix: Matrix, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        seen[matrix] = args[0].detach().flatten(0, -2), torch.zeros_like(output, requires_grad=True)
        return output + seen[matrix][1]

    with ExitStack() as undo, torch.enable_grad(), backbone.keeping(None), backbone.batch(rows) as batch:
        freeze(backbone.model, undo)
        for matrix in matrices:
            undo.enter_context(matrix.module.register_forward_hook(partial(probe, matrix)))
        loss = leads(backbone, batch)
        found = torch.autograd.grad(loss, [seen[matrix][1] for matrix in matrices], materialize_grads=True)
    start = common_start(row.prompt[:-1] for row in rows)
    answers, shared = batch.locate([row.keyed for row in rows]), batch.locate([range(start)] * len(rows)).unique()
    prompts = batch.locate([range(start, row.length) for row in rows]).unique()
    prompts, shared = (some[~torch.isin(some, answers)] for some in (prompts, shared))
    for matrix, gradient in zip(matrices, found, strict=True):
        gradients = gradient.flatten(0, -2).float()
        weighted = seen.pop(matrix)[0] * gradients.norm(dim=1, keepdim=True)
        yield matrix, (gradients[answers], weighted[prompts], weighted[shared])
