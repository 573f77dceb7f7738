"""Updates: what a method puts on a model while one task trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.errors import require, unknown
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Slice
from parsp_mm.model.checkpointing import is_checkpointing, set_checkpointing
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.weights import Weight
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.layers import ConstrainedLayer, project_off
from parsp_mm.protection.region import Region
from parsp_mm.protection.variants import Variants

Backward = Callable[[list[Encoded]], Tensor]
"""Adds the gradient of these rows' mean loss to the parameters', and returns that loss."""


class Update(ABC):
    """Attached, it alone is trainable. Detached, the model is as it was; the learner then merges the deltas."""

    region: Region | None = None
    made_up: Sequence[Encoded] = ()
    """Rows that our own loop trains beside the task's."""
    variants: Variants | None = None
    """Those that our own loop draws anew at each step, where it runs whole rows anyway."""
    kept_prompts: KeptPrompts | None = None
    """Those that the update leaves so nearly alone that our own loop need not compute them again."""

    @abstractmethod
    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        """Return the parameters to train, having pushed onto `undo` whatever takes them off again."""

    @abstractmethod
    def deltas(self) -> dict[str, Delta]:
        """The change so far, on the CPU, by weight key."""

    def kept_apart(self) -> dict[str, Tensor]:
        """For a method that cannot be merged: all that it has learned so far, on the CPU."""
        return {}

    def optimiser(self, parameters: Sequence[nn.Parameter], lr: float) -> torch.optim.Optimizer | None:
        """For our own loop. None: the method's usual one."""
        return None

    def rehearse(self, backward: Backward, rows: list[Encoded], old: list[Encoded]) -> Tensor | None:
        """As the method's, for a rule that needs the update. None: the method's is used."""
        return None

    def keep_within_bound(self) -> None:  # noqa: B027
        """After a trainer that knows nothing of the method's promises."""

    def penalty(self) -> Tensor | float:
        """Added to each step's loss."""
        return 0.0

    def penalise_gradients(self, undo: ExitStack) -> None:  # noqa: B027
        """For a trainer whose loss we cannot add to."""


def summed(scalars: Iterable[Tensor]) -> Tensor:
    """They may lie on different devices."""
    first, *others = scalars
    return torch.stack([first, *(one.to(first.device) for one in others)]).sum()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's randomness from this seed, with the caller's left as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def freeze(model: nn.Module, undo: ExitStack) -> None:
    for parameter in model.parameters():
        undo.callback(parameter.requires_grad_, parameter.requires_grad)
    model.requires_grad_(False)


@contextmanager
def attached(backbone: Backbone, update: Update, seed: int) -> Iterator[list[nn.Parameter]]:
    """Freeze the model and put the update on it. However the block ends, the model is a plain one afterwards."""
    model = backbone.model
    was_checkpointing, had = is_checkpointing(model), set(vars(model))
    hooks = {module: set(module._forward_hooks) for module in model.modules() if isinstance(module, nn.Embedding)}
    with ExitStack() as undo:
        freeze(model, undo)
        try:
            with seeded(seed, backbone.device):
                parameters = update.attach(undo)
            require(bool(parameters), "the method left nothing to train")
            yield parameters
        finally:
            model.eval()
            # A mixed-precision trainer leaves its wrapper on the model's forward.
            for name in {"forward", "_original_forward"} & (vars(model).keys() - had):
                delattr(model, name)
            if is_checkpointing(model) and not was_checkpointing:
                set_checkpointing(model, on=False)
                model.disable_input_require_grads()
            if not was_checkpointing:
                # Each time that a trainer turns checkpointing on again, transformers loses track of its last hook.
                for module, before in hooks.items():
                    for key in module._forward_hooks.keys() - before:
                        del module._forward_hooks[key]


class ConstrainedUpdate(Update):
    """A constrained layer on each of some matrices."""

    def __init__(self, layers: Sequence[ConstrainedLayer]) -> None:
        self.layers = layers

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        return [layer.attach(undo) for layer in self.layers]

    def deltas(self) -> dict[str, Delta]:
        return {layer.key: layer.delta() for layer in self.layers}


class DirectUpdate(Update):
    """Train some of `adapter.weights` themselves, in fp32."""

    def __init__(self, adapter: Backbone, keys: Iterable[str]) -> None:
        self._weights: dict[str, Weight] = {}
        for key in keys:
            require(key in adapter.weights, unknown("weight", key, adapter.weights))
            self._weights[key] = adapter.weights[key]
        self._before: dict[str, Tensor] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        for key, weight in self._weights.items():
            parameter = weight.parameter
            self._before[key] = parameter.data.cpu()
            undo.callback(self._restore, parameter, self._before[key])
            parameter.data = parameter.data.to(torch.float32, copy=True)
            parameter.requires_grad_()
        return [weight.parameter for weight in self._weights.values()]

    def deltas(self) -> dict[str, Delta]:
        found = {}
        for key, weight in self._weights.items():
            change = weight.values.cpu() - weight.orient(self._before[key]).float()
            moved = change.reshape(len(change), -1).ne(0).any(dim=1)
            rows = None if moved.all() else moved.nonzero().flatten()
            found[key] = Delta(values=change.contiguous() if rows is None else change[rows], rows=rows)
        return found

    @staticmethod
    def _restore(parameter: nn.Parameter, before: Tensor) -> None:
        parameter.grad = None
        parameter.data = before.to(parameter.device)


class RectifiedUpdate(DirectUpdate):
    """Eq. 5 and Appendix C as printed: a mask hook, then a projector hook, on each selected matrix's gradient."""

    def __init__(
        self, backbone: Backbone, slices: Sequence[Slice], bases: Mapping[str, Tensor], mask_again: bool = False
    ) -> None:
        super().__init__(backbone, [part.matrix.key for part in slices])
        self._slices = slices
        self._bases, self._mask_again = bases, mask_again

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        parameters = super().attach(undo)
        for part in self._slices:
            weight = part.matrix.weight
            mask = partial(torch.mul, weight.orient(part.mask()))
            undo.enter_context(weight.parameter.register_hook(mask))
            if (basis := self._bases.get(part.matrix.key)) is not None:
                projector = partial(self._project, weight, basis.to(weight.parameter.device))
                undo.enter_context(weight.parameter.register_hook(projector))
                if self._mask_again:
                    undo.enter_context(weight.parameter.register_hook(mask))
        return parameters

    def deltas(self) -> dict[str, Delta]:
        return {key: replace(delta, basis=self._bases.get(key)) for key, delta in super().deltas().items()}

    @staticmethod
    def _project(weight: Weight, basis: Tensor, gradient: Tensor) -> Tensor:
        return weight.orient(project_off(weight.orient(gradient), basis)).contiguous()
