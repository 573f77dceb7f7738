"""Read a model's activations, and what each unit writes to the residual stream."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, sent
from parsp_mm.model.blocks import Block
from parsp_mm.model.lens import Norm
from parsp_mm.model.room import with_room


@dataclass
class Trace:
    """Activations by module, as [size, width] in fp32, filled in over one or more passes.

    Each is allocated once. Small pieces kept from every pass would pin gigabytes of freed memory between them.
    """

    size: int
    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    filled: int = 0
    is_on_host: bool = True
    """False: each stays on its device while that has room."""

    @torch.no_grad()
    def record(
        self,
        backbone: Backbone,
        batch: Batch,
        positions: Tensor,
        inputs: Iterable[nn.Module],
        outputs: Iterable[nn.Module] = (),
    ) -> None:
        span = slice(self.filled, self.filled + len(positions))

        def keep(store: dict[nn.Module, Tensor], module: nn.Module, states: Any) -> None:
            tensor = states[0] if isinstance(states, tuple | list) else states
            tensor = tensor.flatten(0, -2).index_select(0, sent(positions, tensor.device))
            if module not in store:
                place = "cpu" if self.is_on_host else with_room(tensor.device, 4 * self.size * tensor.shape[-1])
                store[module] = torch.zeros(self.size, tensor.shape[-1], dtype=torch.float32, device=place)
            store[module][span] = tensor

        def keep_input(module: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
            keep(self.inputs, module, args or list(named.values()))

        with ExitStack() as hooks:
            for module in set(inputs):
                hooks.enter_context(module.register_forward_pre_hook(keep_input, with_kwargs=True))
            for module in set(outputs):
                hooks.enter_context(module.register_forward_hook(lambda at, _, output: keep(self.outputs, at, output)))
            backbone.logits(batch.inputs, positions[:1])
        self.filled = span.stop


def modules_to_trace(blocks: Sequence[Block]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The inputs and the outputs that `unit_writes` needs."""
    inputs = [module for block in blocks for module in (block.residual, block.output.module, block.post_norm) if module]
    return inputs, [block.gate for block in blocks if block.gate]


@dataclass(frozen=True)
class Writes:
    """Channel c of a block adds `activations[:, c, None] * directions[c]` to the residual stream."""

    residual: Tensor
    """[positions, width], before the block."""
    activations: Tensor
    """[positions, channels]"""
    directions: Tensor
    """[channels, width]"""


def unit_writes(block: Block, found: Trace, device: torch.device) -> Writes:
    activations = found.inputs[block.output.module].to(device) * block.multiplier
    directions = block.output.weight.values.T.to(device, torch.float32)
    if block.gate is not None:
        activations = activations * found.outputs[block.gate].to(device).sigmoid()
    if block.post_norm is not None:
        # Given the length of the block's whole output, the norm is linear in each unit.
        norm = Norm.measure(block.post_norm, directions.shape[1], device)
        activations = activations * norm.inverse_rms(found.inputs[block.post_norm].to(device))
        directions = norm.centre(directions) * norm.gain
    return Writes(found.inputs[block.residual].to(device), activations, directions)


class Reached(Exception):
    """Ends a forward pass early."""


@contextmanager
def ending_before(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A pass inside ends at the first of them, after the hooks that it has already."""

    def stop(*_: object) -> None:
        raise Reached

    with ExitStack() as hooks, suppress(Reached):
        # A sharded model must finish the pass that it began.
        for module in () if ranks.is_sharded() else modules:
            hooks.enter_context(module.register_forward_pre_hook(stop))
        yield


@torch.no_grad()
def states_entering(backbone: Backbone, layer: int, rows: Sequence[Encoded]) -> dict[Encoded, Tensor]:
    """Each row's [positions, width] on the CPU, from one pass that ends there."""
    found: dict[Encoded, Tensor] = {}

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        flat = args[0].flatten(0, -2).cpu()
        found.update({row: flat[places] for row, places in zip(rows, batch.positions, strict=True)})

    module = backbone.layouts[layer].layer
    with backbone.batch(rows) as batch, module.register_forward_pre_hook(keep), ending_before([module]):
        backbone.logits(batch.inputs, batch.answer_positions)
    return found
