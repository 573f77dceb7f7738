"""Run the layers below the lowest trained one once per task, not once per epoch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded
from parsp_mm.model.blocks import override_forward
from parsp_mm.training.checks.layout import agree, answer_logits

MOST_BYTES = 2**31
# Fewer layers than this share save less than the extra pass costs.
LEAST_SHARE = 0.25


class _Reached(Exception):
    pass


class FrozenLayers:
    """With no layers to skip, `skipping` does nothing."""

    def __init__(self, backbone: Backbone, count: int = 0) -> None:
        self._backbone = backbone
        self.count = count
        self._states: dict[Encoded, Tensor] = {}

    @classmethod
    def below(cls, backbone: Backbone, count: int, rows: Sequence[Encoded]) -> "FrozenLayers":
        """Skips none where that would not pay, or would change the result."""
        size = sum(row.length for row in rows) * backbone.head_module.in_features * backbone.dtype.itemsize
        is_worth_it = count >= max(1, LEAST_SHARE * len(backbone.layouts)) and size <= MOST_BYTES
        # Each rank would need every row.
        if not is_worth_it or ranks.processes() > 1 or backbone.encoder_blocks or _has_dropout(backbone):
            return cls(backbone)
        frozen = cls(backbone, count)
        # A medium may reach the decoder at several layers.
        of_each_kind = {span.medium.kind: [row] for row in rows for span in row.media}
        if not all(map(frozen._changes_nothing, [backbone.probe_rows(), *of_each_kind.values()])):
            return cls(backbone)
        for group in progress(backbone.passes(rows), "running the frozen layers"):
            frozen._store([rows[index] for index in group])
        return frozen

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Every batch of these rows inside the block skips the layers."""
        usual, self._backbone.shortcut = self._backbone.shortcut, self.skipping
        try:
            yield
        finally:
            self._backbone.shortcut = usual

    @contextmanager
    def skipping(self, batch: Batch) -> Iterator[None]:
        """Run the forward and the backward pass inside."""

        def stored(states: Tensor, *_: Any, **__: Any) -> Tensor:
            flat = torch.zeros(states.shape[:-1].numel(), states.shape[-1], dtype=states.dtype)
            for row, places in zip(batch.rows, batch.positions, strict=True):
                flat[places] = self._states[row]
            return flat.view_as(states).to(states.device, non_blocking=True)

        with ExitStack() as undo:
            is_known = self._backbone.shared_tree is None and all(row in self._states for row in batch.rows)
            for at, layout in enumerate(self._backbone.layouts[: self.count if is_known else 0], start=1):
                override_forward(undo, layout.layer, stored if at == self.count else lambda states, *_, **__: states)
            yield

    def _store(self, rows: Sequence[Encoded]) -> None:
        self._states |= states_entering(self._backbone, self.count, rows)

    @torch.no_grad()
    def _changes_nothing(self, rows: Sequence[Encoded]) -> bool:
        """Not if layers hand each other more than their output."""
        backbone = self._backbone
        try:
            self._store(rows)
            with backbone.batch(rows) as batch, self.skipping(batch):
                found = backbone.logits(batch.inputs, batch.answer_positions)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, KeyError, IndexError, AttributeError):
            return False
        return agree(backbone, found, answer_logits(backbone, rows))


@torch.no_grad()
def states_entering(backbone: Backbone, layer: int, rows: Sequence[Encoded]) -> dict[Encoded, Tensor]:
    """Each row's [positions, width] on the CPU, from one pass that ends there."""
    found: dict[Encoded, Tensor] = {}

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        flat = args[0].flatten(0, -2).cpu()
        found.update({row: flat[places] for row, places in zip(rows, batch.positions, strict=True)})
        # A sharded model must finish the pass that it began.
        if not ranks.is_sharded():
            raise _Reached

    module = backbone.layouts[layer].layer
    with backbone.batch(rows) as batch, module.register_forward_pre_hook(keep), suppress(_Reached):
        backbone.logits(batch.inputs, batch.answer_positions)
    return found


def count_frozen(backbone: Backbone, parameters: Sequence[nn.Parameter]) -> int:
    layer_of = {id(weight): layout.index for layout in backbone.layouts for weight in layout.layer.parameters()}
    return min(layer_of.get(id(parameter), 0) for parameter in parameters)


def _has_dropout(backbone: Backbone) -> bool:
    in_modules = any(isinstance(module, nn.Dropout) and module.p for module in backbone.decoder_module.modules())
    return in_modules or any(rate for name, rate in backbone.config.to_dict().items() if "drop" in name)
