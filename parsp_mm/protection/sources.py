"""What a subspace can be built from: the vectors that a matrix reads, or the rows of its gradient.

Ranks divide first the passes, and then the inputs: each is handed only its share of the sources.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, plan_passes
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.tracing import Trace
from parsp_mm.protection.memory import POSITIONS_PER_FOLD

ROWS_PER_GRADIENT = 8


def sample_positions(rows: Sequence[Encoded], count: int | None, seed: int) -> list[list[int]]:
    """For each row, which positions to remember: half of all from answers, where there are that many."""
    answers: list[tuple[int, int]] = []
    others: list[tuple[int, int]] = []
    for index, row in enumerate(rows):
        for at in range(row.length):
            (answers if row.trained[at + 1] else others).append((index, at))
    if count is not None and count < len(answers) + len(others):
        generator = random.Random(seed)
        answers = generator.sample(answers, min(len(answers), max(count // 2, count - len(others))))
        others = generator.sample(others, count - len(answers))
    chosen: list[list[int]] = [[] for _ in rows]
    for index, at in sorted(answers + others):
        chosen[index].append(at)
    return chosen


def by_source(matrices: Sequence[Matrix]) -> dict[str, Matrix]:
    return {matrix.source: matrix for matrix in matrices}


def inputs_at(
    backbone: Backbone, matrices: Mapping[str, Matrix], rows: Sequence[Encoded], wanted: Sequence[Sequence[int]]
) -> Iterator[dict[str, Tensor]]:
    """By source, the inputs at the wanted positions of each row, about a fold's worth at a time."""
    own = set(ranks.share_of_layers(list(matrices)))
    if ranks.is_sharded():
        # This rank makes every pass, so no other needs what it sees.
        matrices = {source: matrix for source, matrix in matrices.items() if source in own}
    for found in _traces(backbone, rows, wanted, [matrix.module for matrix in matrices.values()]):
        chunk = {}
        for source, matrix in matrices.items():
            inputs = found.inputs.pop(matrix.module, None)
            inputs = ranks.total(torch.zeros(found.size, matrix.columns) if inputs is None else inputs)
            if source in own:
                chunk[source] = inputs
        yield chunk


def _without_classes(rows: Sequence[Encoded], group: Sequence[int]) -> list[Encoded]:
    """Reading inputs needs no head, and an anchor may have none."""
    return [replace(rows[index], classes=()) for index in group]


def _traces(
    backbone: Backbone, rows: Sequence[Encoded], wanted: Sequence[Sequence[int]], modules: Sequence[nn.Module]
) -> Iterator[Trace]:
    """The positions of other ranks' passes are zero."""
    passes = [used for group in plan_passes(rows) if (used := [index for index in group if wanted[index]])]
    counts = [sum(len(wanted[index]) for index in group) for group in passes]
    found = Trace(0)
    for number, group in enumerate(progress(passes, "remembering")):
        if found.filled == found.size:
            fitting = [size for size in accumulate(counts[number:]) if size <= POSITIONS_PER_FOLD]
            found = Trace(max(fitting, default=counts[number]))
        if (number - ranks.index()) % ranks.count() == 0:
            with backbone.batch(_without_classes(rows, group)) as batch:
                found.record(backbone, batch, batch.locate([wanted[index] for index in group]), modules)
        else:
            found.filled += counts[number]
        if found.filled == found.size:
            yield found


def drawn_from(vectors: Tensor, count: int | None, generator: torch.Generator) -> Tensor:
    chosen = torch.randperm(len(vectors), generator=generator)[:count]
    return vectors[chosen.to(vectors.device)].to("cpu", torch.float32)


@torch.no_grad()
def sampled_patches(
    backbone: Backbone, rows: Sequence[Encoded], count: int | None, seed: int, only: str | None = None
) -> dict[str, Tensor]:
    """By source, about `count` of the vectors that a classifier's matrices read. Each layer has its own positions."""
    matrices = by_source(backbone.matrices)
    found: dict[str, list[Tensor]] = {
        source: [] for source in ([only] if only else ranks.share_of_layers(list(matrices)))
    }
    generators = {source: torch.Generator().manual_seed(seed) for source in found}

    def keep(source: str, share: float, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        vectors = matrices[source].read(args[0])
        found[source].append(drawn_from(vectors, count and math.ceil(count * share), generators[source]))

    for group in progress(plan_passes(rows), "remembering"):
        with ExitStack() as hooks, backbone.batch(_without_classes(rows, group)) as batch:
            for source in found:
                hook = partial(keep, source, len(group) / len(rows))
                hooks.enter_context(matrices[source].module.register_forward_pre_hook(hook))
            backbone.logits(batch.inputs, batch.answer_positions)
    return {source: torch.cat(parts) for source, parts in found.items()}


class _Gradient:
    """`errors^T inputs`, summed over passes, and kept as those factors while they are the smaller form."""

    def __init__(self, rows: int, columns: int) -> None:
        self._errors, self._inputs = torch.zeros(0, rows), torch.zeros(0, columns)
        self._sum: Tensor | None = None

    def add(self, errors: Tensor, inputs: Tensor) -> None:
        if self._sum is None and len(self._errors) + len(errors) < errors.shape[1]:
            self._errors, self._inputs = (
                torch.cat([self._errors, errors.cpu()]),
                torch.cat([self._inputs, inputs.cpu()]),
            )
        else:
            self._sum = self._dense() + (errors.T @ inputs).cpu()

    def rows(self) -> Tensor:
        """With the gradient's singular values and right vectors."""
        if self._sum is None and ranks.count() == 1:
            triangle: Tensor = torch.linalg.qr(self._errors.T, mode="r").R
            return triangle @ self._inputs
        return ranks.total(self._dense())

    def _dense(self) -> Tensor:
        return self._errors.T @ self._inputs if self._sum is None else self._sum


def gradient_rows(
    backbone: Backbone, matrices: Sequence[Matrix], rows: Sequence[Encoded], most: int | None = None
) -> dict[str, Tensor]:
    """By matrix, on every rank, the gradient of the rows' mean loss, up to a rotation of its outputs.

    A matrix with more than `most` outputs gives that many random combinations of them instead.
    """
    sums = {matrix.key: _Gradient(min(matrix.rows, most or matrix.rows), matrix.columns) for matrix in matrices}
    # It draws the backward pass through frozen layers, and is all that the pass is asked for.
    seed = torch.zeros((), requires_grad=True)

    @cache
    def mixture(outputs: int, kept: int, device: torch.device) -> Tensor:
        return torch.randn(outputs, kept, generator=torch.Generator().manual_seed(0)).to(device) / math.sqrt(kept)

    def add(matrix: Matrix, inputs: Tensor, gradient: Tensor) -> None:
        errors = matrix.written(gradient).float()
        if most and matrix.rows > most:
            errors = errors @ mixture(matrix.rows, most, errors.device)
        sums[matrix.key].add(errors, matrix.read(inputs).float())

    def watch(matrix: Matrix, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output + seed
        output.register_hook(partial(add, matrix, args[0].detach()))
        return output

    own, targets = ranks.share(rows), sum(len(row.targets) for row in rows)
    with ExitStack() as hooks, torch.enable_grad():
        for matrix in matrices:
            hooks.enter_context(matrix.module.register_forward_hook(partial(watch, matrix)))
        for start in progress(range(0, len(own), ROWS_PER_GRADIENT), "taking gradients"):
            with backbone.batch(own[start : start + ROWS_PER_GRADIENT]) as batch:
                logits = backbone.logits(batch.inputs, batch.answer_positions)
                loss = cross_entropy(logits, batch.targets.to(logits.device), reduction="sum") / targets
                torch.autograd.grad(loss, seed)
    return {key: found.rows() for key, found in sums.items()}


def stacked_by_source(matrices: Sequence[Matrix], gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        source: torch.cat([gradients[matrix.key] for matrix in matrices if matrix.source == source])
        for source in ranks.share_of_layers(list(by_source(matrices)))
    }
