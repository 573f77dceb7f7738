"""The damped update: no direction is forbidden, and each costs what earlier tasks have put into it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.console import notice
from parsp_mm.model.blocks import Slice
from parsp_mm.protection.deltas import Delta, scaled
from parsp_mm.protection.layers import ConstrainedLayer
from parsp_mm.protection.moments import Directions, Moments
from parsp_mm.protection.sensitivity import GAIN, Steering
from parsp_mm.protection.updates import ConstrainedUpdate, summed

MOMENTUM = 0.8
# A direction learns as fast as its gain, up to about this.
GAIN_CAP = 10.0
# Of the change's effect on the task's own answers. The rest is noise. The last hundredth still holds rare labels.
KEPT_EFFECT = 0.999
PRICE_STEP, PRICES = 0.05, 4000
PRICE_SHARES = (1, 1 / 2, 1 / 4, 0)
SAFE_LEAD = 8.0


class DampedLayer(ConstrainedLayer):
    """`delta = P B V`. Only `B` trains. The rest makes a step along any of it disturb the old tasks about alike."""

    vectors: Tensor
    old_shares: Tensor
    held: Tensor
    held_shares: Tensor
    start_left: Tensor
    read: Tensor
    """The vectors, and then those of the fixed part."""

    def __init__(
        self, part: Slice, directions: Directions, scale: float, unit: float, steering: Steering | None = None
    ) -> None:
        """An entry of `free` counts as `unit` lengths of the residual stream."""
        super().__init__(part, (part.matrix.rows, len(directions.gains)))
        self._unit, old_shares = unit, 1 / (1 + directions.gains / GAIN_CAP)
        self._effects = (directions.gains * old_shares).sqrt()
        self.register_buffer("old_shares", old_shares, persistent=False)
        vectors = directions.vectors * old_shares.sqrt()[:, None] * scale * unit
        self.register_buffer("vectors", vectors * (GAIN if steering else 1), persistent=False)
        steering = steering or Steering(torch.zeros(0, part.matrix.rows), torch.zeros(0))
        self.register_buffer("held", steering.held, persistent=False)
        self.register_buffer("held_shares", steering.shares[:, None], persistent=False)
        self.start_from(torch.zeros(part.matrix.rows, 0), self.vectors.new_zeros(0, self.vectors.shape[1]))

    def start_from(self, left: Tensor, values: Tensor) -> None:
        """A fixed part of the change, which training adds to."""
        self.register_buffer("start_left", left.to(self.free.device), persistent=False)
        self.register_buffer("read", torch.cat([self.vectors, values.to(self.vectors.device)]), persistent=False)

    def steered(self, written: Tensor) -> Tensor:
        """`P` times these columns."""
        return written - self.held.T @ (self.held_shares * (self.held @ written))

    def added(self, inputs: Tensor) -> Tensor:
        # In fp32: the vectors cancel what tasks have in common, which is most of an input.
        with torch.autocast(self.free.device.type, enabled=False):
            written = torch.cat([self.steered(self.free), self.start_left], dim=1)
            return (inputs.float() @ self.read.T @ written.T).to(inputs.dtype)

    def cost(self) -> Tensor:
        """The squared change on all that is remembered."""
        return (self.free.square() * self.old_shares).sum() * self._unit**2

    def slope(self) -> Tensor:
        """Of the cost."""
        return 2 * self.free.detach() * self.old_shares * self._unit**2

    def delta(self) -> Delta:
        free, vectors = self.free.detach().cpu(), self.vectors.cpu()
        if not free.isfinite().all():
            return Delta(left=free, values=vectors, columns=self.part.index)
        left, values, _ = torch.linalg.svd(free * self._effects, full_matrices=False)
        effects = values.square()
        left = left[:, : int((effects.cumsum(0) < KEPT_EFFECT * effects.sum()).sum()) + 1].contiguous()
        return Delta(
            left=torch.cat([self.steered(left.to(self.free.device)), self.start_left], dim=1).cpu(),
            values=torch.cat([left.T @ free @ vectors, self.read[len(vectors) :].cpu()]),
            columns=self.part.index,
        )


class DampedUpdate(ConstrainedUpdate):
    layers: Sequence[DampedLayer]

    def __init__(
        self, layers: Sequence[DampedLayer], memory: Moments, stiffness: float, limit: float, allowance: float
    ) -> None:
        super().__init__(layers)
        self._memory, self._stiffness, self._limit, self._allowance = memory, stiffness, limit, allowance

    def start_from(self, deltas: Mapping[str, Delta]) -> None:
        for layer in self.layers:
            if (delta := deltas.get(layer.key)) and delta.left is not None:
                layer.start_from(delta.left, delta.values)

    @torch.no_grad()
    def restrain(self, leads: Callable[[], Tensor]) -> None:
        """Shrink the directions that old inputs use most, until general answers are disturbed within the allowance.

        What goes is mostly rows learned by heart, which does nothing for new rows and much harm to other text.
        It stops short of bringing an answered training row's lead below the safe one.
        """
        if self._allowance == math.inf:
            return
        pairs = [
            (layer.old_shares.cpu(), (written.T @ written).cpu() * (read @ read.T))
            for layer in self.layers
            for written in [layer.steered(layer.free)]
            for read in [layer.vectors.cpu() @ self._memory.general_inputs(layer.part.matrix.source)]
        ]

        def fits(price: float) -> bool:
            squares = (kept @ products @ kept for shares, products in pairs for kept in [1 / (1 + price * shares)])
            return bool(summed(squares).sqrt() <= self._allowance)

        price = PRICE_STEP * bisect_left(range(PRICES), True, key=lambda step: fits(PRICE_STEP * step))
        if not price:
            return
        reached, trained = leads(), [layer.free.clone() for layer in self.layers]
        for share in PRICE_SHARES:
            for layer, free in zip(self.layers, trained, strict=True):
                layer.free.copy_(free / (1 + share * price * layer.old_shares))
            if not share or (leads() >= reached.clamp(max=SAFE_LEAD))[reached > 0].all():
                break

    def penalty(self) -> Tensor:
        return self._stiffness * summed(layer.cost() for layer in self.layers)

    def penalise_gradients(self, undo: ExitStack) -> None:
        def penalised(layer: DampedLayer, gradient: Tensor) -> Tensor:
            return gradient + self._stiffness * layer.slope()

        for layer in self.layers:
            undo.enter_context(layer.free.register_hook(partial(penalised, layer)))

    def optimiser(self, parameters: Sequence[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return EvenSteps(parameters, {"lr": lr})

    def deltas(self) -> dict[str, Delta]:
        """Whatever trained them, they are scaled down to the limit."""
        deltas = super().deltas()
        if (worst := max(self._memory.disturbance(deltas), default=0.0)) <= self._limit:
            return deltas
        share = self._limit / worst
        notice(f"  The update would disturb an earlier task by {worst:.3f}, so it is cut to {share:.0%} of its size.")
        return scaled(deltas, share)


class EvenSteps(torch.optim.Optimizer):
    """Momentum on gradients of one length. Adam would move as far along a useless direction as along a useful one."""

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
