"""The damped update: no direction is forbidden, and each costs what earlier tasks have put into it."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from parsp_mm.model.blocks import Slice
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.layers import ConstrainedLayer
from parsp_mm.protection.tiles import Moment, tiled
from parsp_mm.protection.updates import ConstrainedUpdate, seeded, summed

MOMENTUM = 0.8
WITHIN_ROUNDING = 0.999
# The energy that all directions have between them for what no sample has shown, as a share of the task's own.
RIDGE = 0.05
EVEN = 1.0


@dataclass(frozen=True)
class Directions:
    vectors: Tensor
    """[rank, columns]. Along each, the new inputs' energy and `full_gain` times the old ones' add up to 1."""
    old_shares: Tensor
    writing: Tensor
    """[tiles, side, side]: the inverse root of the gradients' moment, which makes what answers feel most dear."""

    @classmethod
    def find(
        cls, new: Tensor, old: Moment, felt: Sequence[Moment], rank: int, seed: int, columns: Tensor, full_gain: float
    ) -> Self:
        """Where the new inputs are strongest against the old ones, in these columns: generalised eigenvectors."""
        width = new.shape[1]
        is_read = new.new_zeros(width, 1).index_fill(0, columns.to(new.device), 1)
        root = old.within(is_read).root(_ridge(new)).float()
        whitened = torch.linalg.solve_triangular(root, tiled(new.T * is_read), upper=False).flatten(0, 1)[:width]
        with seeded(seed, new.device):
            left, values, _ = torch.svd_lowrank(whitened, min(rank + 8, len(columns), len(new)), niter=1)
        shares = 1 / (full_gain + values[:rank].square())
        vectors = torch.linalg.solve_triangular(root.mT, tiled(left[:, :rank] * shares.sqrt()), upper=True)
        return cls((vectors.flatten(0, 1)[:width] * is_read).T.contiguous().cpu(), shares.cpu(), _inverse_root(felt))


def gains(new: Tensor, old: Moment) -> Tensor:
    """Attribution: how far a change of each column moves the task's answers, for each unit that it moves old ones."""
    return new.square().sum(dim=0) / (old.diagonal[: new.shape[1]] + _ridge(new) + 1e-30)


def _ridge(new: Tensor) -> float:
    return RIDGE * float(new.square().sum()) / new.shape[1]


def _inverse_root(moments: Sequence[Moment]) -> Tensor:
    """Of their mean at an energy of 1, plus as much again that all directions share."""
    tiles = torch.stack([one.tiles / one.energy for one in moments if one.energy] or [moments[0].tiles]).mean(dim=0)
    root = Moment(tiles).root(EVEN / (len(tiles) * tiles.shape[1])).float()
    identity = torch.eye(tiles.shape[1], device=root.device)
    inverse: Tensor = torch.linalg.solve_triangular(root.mT, identity, upper=True)
    return inverse.cpu()


class DampedLayer(ConstrainedLayer):
    """`delta = P B V`, where only `B` trains. A step of one length along any of it changes the answers about alike."""

    vectors: Tensor
    old_shares: Tensor
    writing: Tensor
    sketched: Tensor
    """[rank, earlier steps, sketches]"""

    def __init__(self, part: Slice, directions: Directions, sketch: Tensor | None, unit: float) -> None:
        """An entry of `free` counts as `unit` nats."""
        super().__init__(part, (part.shape[0], len(directions.old_shares)))
        # They are stored in 16 bits, so they are trained as they will be stored.
        scales = directions.vectors.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        self._rounded = (directions.vectors / scales).half().float()
        self._scales = scales.T * unit
        vectors = self._rounded * self._scales.T
        sketched = torch.zeros(len(vectors), 0, 1) if sketch is None else torch.tensordot(vectors, sketch, 1)
        buffers = {"vectors": vectors, "old_shares": directions.old_shares * unit**2, "sketched": sketched}
        buffers["writing"] = directions.writing
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    @property
    def written(self) -> Tensor:
        return self._weighed(self.free)

    def _weighed(self, columns: Tensor) -> Tensor:
        return (self.writing @ tiled(columns)).flatten(0, 1)[: len(columns)]

    def added(self, inputs: Tensor) -> Tensor:
        # In fp32: the vectors cancel what tasks have in common, which is most of an input.
        with torch.autocast(self.free.device.type, enabled=False):
            read = inputs.flatten(0, -2).float() @ self.vectors.T
            # The same product, in whichever order is cheaper.
            added = read @ self.written.T if len(read) > read.shape[1] else self._weighed(self.free @ read.T).T
        return added.to(inputs.dtype).reshape(*inputs.shape[:-1], len(self.free))

    def cost(self) -> Tensor:
        """The squared change on all that is remembered."""
        return (self.free.square() * self.old_shares).sum()

    def slope(self) -> Tensor:
        """Of the cost."""
        return 2 * self.free.detach() * self.old_shares

    def moved(self) -> Tensor:
        """The squared change on each earlier step."""
        changes = self._weighed(self.free @ self.sketched.flatten(1))
        return changes.square().sum(dim=0).view(self.sketched.shape[1:]).sum(dim=1)

    def delta(self) -> Delta:
        left = (self.written.detach().cpu() * self._scales).half().float()
        return Delta(left=left, values=self._rounded, is_rounded_once=True)


class DampedUpdate(ConstrainedUpdate):
    layers: Sequence[DampedLayer]

    def __init__(self, layers: Sequence[DampedLayer], price: float, bound: float) -> None:
        super().__init__(layers)
        self._price, self._bound = price, bound

    def penalty(self) -> Tensor:
        return self._price * summed(layer.cost() for layer in self.layers)

    def penalise_gradients(self, undo: ExitStack) -> None:
        def penalised(layer: DampedLayer, gradient: Tensor) -> Tensor:
            return gradient + self._price * layer.slope()

        for layer in self.layers:
            undo.enter_context(layer.free.register_hook(partial(penalised, layer)))

    def optimiser(self, parameters: Sequence[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return EvenSteps(parameters, lr, self.keep_within_bound)

    @torch.no_grad()
    def keep_within_bound(self) -> None:
        """After each of our own steps, so that nothing that training has reached is cut afterwards."""
        if self._bound == math.inf:
            return
        device = self.layers[0].free.device
        moved = torch.stack([layer.moved().to(device) for layer in self.layers]).sum(dim=0)
        if len(moved):
            share = (WITHIN_ROUNDING * self._bound / moved.max().sqrt()).clamp(max=1)
            for layer in self.layers:
                layer.free.mul_(share.to(layer.free.device))


class EvenSteps(torch.optim.Optimizer):
    """Momentum on gradients of one length. Adam would move as far along a useless direction as along a useful one."""

    def __init__(self, parameters: Sequence[nn.Parameter], lr: float, after_step: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": lr})
        self._after_step = after_step

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        moving = [(one, one.grad) for one in group["params"] if one.grad is not None]
        norm = nn.utils.get_total_norm([gradient for _, gradient in moving]).clamp(min=1e-30)
        length = group["lr"] * math.sqrt(sum(one.numel() for one, _ in moving))
        for one, gradient in moving:
            state = self.state[one]
            state["step"] = state.get("step", torch.zeros(())) + 1
            state["mean"] = state.get("mean", torch.zeros_like(one)).lerp(gradient / norm.to(one.device), 1 - MOMENTUM)
            one.sub_(state["mean"] * (length / (1 - MOMENTUM ** float(state["step"]))))
        self._after_step()
