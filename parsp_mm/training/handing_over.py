"""Add to the gradients of another trainer, whose loss we cannot reach, what our own loop would add to its loss."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.hashing import derive_seed, sample
from parsp_mm.protection.objectives import Objective, handicaps_of
from parsp_mm.protection.updates import Update

ROWS_AT_ONCE = 8


def hand_over(
    undo: ExitStack, update: Update, parameters: list[nn.Parameter], objective: Objective, rows: int, seed: int
) -> None:
    """Beside the mean loss of a task of so many rows, that of the made-up ones counts as their number does."""
    if not update.made_up:
        update.penalise_gradients(undo)
        return
    rehearsal = _Rehearsal(update, parameters, objective, len(update.made_up) / rows, seed)
    for at, parameter in enumerate(parameters):
        undo.enter_context(parameter.register_hook(partial(rehearsal.added_to, at)))


@dataclass
class _Rehearsal:
    update: Update
    parameters: list[nn.Parameter]
    objective: Objective
    weight: float
    seed: int
    _owed: dict[int, Tensor] = field(default_factory=dict)
    _is_running: bool = False

    def added_to(self, at: int, gradient: Tensor) -> Tensor:
        """The first parameter that a backward pass reaches has the rehearsal made for all."""
        if self._is_running:
            return gradient
        if at not in self._owed:
            self._is_running = True
            try:
                self._owed = dict(enumerate(self._gradients()))
            finally:
                self._is_running = False
        return gradient + self._owed.pop(at)

    @torch.enable_grad()
    def _gradients(self) -> tuple[Tensor, ...]:
        backbone, made_up = self.objective.backbone, self.update.made_up
        # Drawn by the weights, so that a trainer that resumes from a checkpoint draws the same rows.
        rows = sample(made_up, ROWS_AT_ONCE, derive_seed(self.seed, self.parameters[0].sum().item()))
        # Evaluating also turns checkpointing off, whose re-entrant kind gives no gradients on request.
        with backbone.evaluating(), backbone.keeping(self.update.kept_prompts), backbone.batch(rows) as batch:
            with backbone.mixing_types():
                loss = self.weight * self.objective.loss(batch, handicaps_of(batch, 0.0)) / len(batch.targets)
            penalty = torch.as_tensor(self.update.penalty()).to(loss.device)
            return torch.autograd.grad(loss + penalty, self.parameters, materialize_grads=True)
