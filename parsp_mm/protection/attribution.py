"""Eq. 3: how much adding a unit's output to the residual stream raises the log-probability of the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, plan_passes
from parsp_mm.model.blocks import Block
from parsp_mm.model.lens import Lens
from parsp_mm.model.tracing import Trace, Writes, modules_to_trace, unit_writes

POSITIONS_PER_GRADIENT = 256
UNITS_PER_PROJECTION = 64
# Logits handled at once. On a CPU, few enough to stay in its cache.
LOGITS_PER_CHUNK = {"cpu": 2**20}
LOGITS_PER_CHUNK_ELSEWHERE = 2**26


def scored_targets(rows: Sequence[Encoded], count: int) -> list[range]:
    """Which targets of each row to score: from the first that is not the same in every answer, never the end token."""
    answers = [row.targets[:-1] or row.targets for row in rows]
    first = next((at for at in range(max(map(len, answers))) if len({a[at : at + 1] for a in answers}) > 1), 0)
    return [range(min(first, len(answer) - 1), min(first + count, len(answer))) for answer in answers]


@dataclass(frozen=True)
class Attribution:
    """Activations from one pass over the calibration rows, from which any unit can be scored.

    Each rank holds its share of the rows, and scores are summed over ranks.
    """

    lens: Lens
    activations: Trace
    targets: Tensor
    weights: Tensor
    """Per position. Each row counts the same, however many of its targets are scored."""
    owners: Tensor
    """Per position, its row."""

    @classmethod
    def measure(
        cls, backbone: Backbone, rows: Sequence[Encoded], targets_per_row: int = 1, blocks: Sequence[Block] = ()
    ) -> "Attribution":
        scored = scored_targets(rows, targets_per_row)
        rows = [row.up_to(targets.stop) for row, targets in zip(rows, scored, strict=True)]
        share = ranks.share(range(len(rows)))
        # A rank without rows scores one at no weight, so that it has something to add.
        own = share or range(1)
        found, targets, owners = Trace(sum(len(scored[index]) for index in own)), [], []
        passes = [[own[at] for at in group] for group in plan_passes([rows[index] for index in own])]
        for group in progress(passes, "attributing"):
            wanted = [[rows[index].predicting[at] for at in scored[index]] for index in group]
            with backbone.batch([rows[index] for index in group]) as batch:
                found.record(backbone, batch, batch.locate(wanted), *modules_to_trace(blocks or backbone.blocks))
            targets += [row.targets[at] for index, row in zip(group, batch.rows, strict=True) for at in scored[index]]
            owners += [index for index in group for _ in scored[index]]
        weights = [bool(share) / (len(scored[index]) * len(rows)) for index in owners]
        return cls(
            backbone.lens_for(rows[0]),
            found,
            *(torch.tensor(one, device=backbone.device) for one in (targets, weights, owners)),
        )

    def screen(self, block: Block) -> Tensor:
        """Eq. 3 to first order for every unit, from one gradient through the lens."""
        return ranks.total((self.weights @ self._first_order(block)).view(block.units, -1).sum(dim=1)).cpu()

    def exact(self, block: Block, units: Sequence[int]) -> Tensor:
        return ranks.total(torch.stack([self.weights @ gains for gains in self._exact_gains(block, units)])).cpu()

    def by_row(self, block: Block, *, exact: bool) -> Tensor:
        """[rows, units], whose mean over rows is the score."""
        if exact:
            gains = torch.stack(self._exact_gains(block, range(block.units)), dim=1)
        else:
            gains = self._first_order(block).unflatten(1, (block.units, -1)).sum(dim=2)
        rows = int(self.owners.max()) + 1
        return gains.new_zeros(rows, block.units).index_add(0, self.owners, gains * self.weights[:, None] * rows).cpu()

    def _first_order(self, block: Block) -> Tensor:
        """[positions, channels]"""
        writes = self._writes(block)
        parts = torch.arange(len(self.targets)).split(POSITIONS_PER_GRADIENT)
        gradients = [self.lens.gradient(writes.residual[part], self.targets[part]) for part in parts]
        return (torch.cat(gradients) @ writes.directions.T) * writes.activations

    @torch.no_grad()
    def _exact_gains(self, block: Block, units: Sequence[int]) -> list[Tensor]:
        """Eq. 3 itself. The head is applied once to the residual and once to each direction, not to each sum."""
        lens, writes = self.lens, self._writes(block)
        projected = lens.project(writes.residual)
        step = max(1, LOGITS_PER_CHUNK.get(projected.device.type, LOGITS_PER_CHUNK_ELSEWHERE) // projected.shape[1])
        # Fresh memory for each chunk would cost several times its arithmetic.
        buffers = projected.new_empty(2, min(step, len(projected)), projected.shape[1])

        def log_probabilities(activations: Tensor, directions: Tensor, own_projected: Tensor) -> Tensor:
            inverse_rms = lens.norm.inverse_rms(torch.addmm(writes.residual, activations, directions))
            add = torch.addcmul if len(directions) == 1 else torch.addmm
            found = []
            for at in (slice(start, start + step) for start in range(0, len(projected), step)):
                logits, chances = buffers[:, : len(projected[at])]
                add(projected[at], activations[at], own_projected, out=logits)
                torch.log_softmax(lens.finish(logits, inverse_rms[at], out=logits), dim=1, out=chances)
                found.append(chances.gather(1, self.targets[at, None]))
            return torch.cat(found).flatten()

        # With no channel added.
        before = log_probabilities(writes.activations[:, :0], writes.directions[:0], projected[:0])
        gains = []
        for some in torch.tensor(units).split(max(1, UNITS_PER_PROJECTION // block.unit_width)):
            channels = block.columns_of(some.tolist()).view(len(some), -1)
            for own, own_projected in zip(channels, lens.project(writes.directions[channels]), strict=True):
                after = log_probabilities(writes.activations[:, own], writes.directions[own], own_projected)
                gains.append(after - before)
        return gains

    def _writes(self, block: Block) -> Writes:
        return unit_writes(block, self.activations, self.targets.device)
