"""Updates: what a method puts on a model while one task trains."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.blocks import Slice, Weight
from parsp_mm.errors import require, unknown
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.region import Region

PARAMETER_NAME = "parsp_delta"


def project_off(matrix: Tensor, basis: Tensor | None) -> Tensor:
    """Eq. 7: `G - (G U) U^T`, with no width x width projector."""
    return matrix if basis is None else matrix - (matrix @ basis) @ basis.T


class Update(ABC):
    """Attached, it alone is trainable. Detached, the model is as it was; the learner then merges the deltas."""

    region: Region | None = None

    @abstractmethod
    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        """Return the parameters to train, having pushed onto `undo` whatever takes them off again."""

    @abstractmethod
    def deltas(self) -> dict[str, Delta]:
        """The change so far, on the CPU, by weight key."""

    def kept_apart(self) -> dict[str, Tensor]:
        """For a method that cannot be merged: all that it has learned so far, on the CPU."""
        return {}

    def penalty(self) -> Tensor | float:
        """Added to each step's loss."""
        return 0.0


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's randomness from this seed, with the caller's left as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@contextmanager
def attached(adapter: Adapter, update: Update, seed: int) -> Iterator[list[nn.Parameter]]:
    """Freeze the model and put the update on it. However the block ends, the model is a plain one afterwards."""
    model = adapter.model
    was_trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    was_checkpointing, had = model.is_activation_checkpointing, set(vars(model))
    with ExitStack() as undo:
        for parameter, flag in was_trainable:
            undo.callback(parameter.requires_grad_, flag)
        model.requires_grad_(False)
        try:
            with seeded(seed, adapter.device):
                parameters = update.attach(undo)
            require(bool(parameters), "the method left nothing to train")
            yield parameters
        finally:
            model.eval()
            # A mixed-precision trainer leaves its wrapper on the model's forward.
            for name in {"forward", "_original_forward"} & (vars(model).keys() - had):
                delattr(model, name)
            if model.is_activation_checkpointing and not was_checkpointing:
                model.activation_checkpointing_disable()
                model.disable_input_require_grads()


class ConstrainedUpdate(Update):
    """Each slice gets an fp32 parameter `A`, and a hook adds the output of `delta = A - (A U) U^T`.

    The base weights never train, so no optimiser, weight decay or dtype can leave the region or the null space.
    """

    def __init__(self, slices: Sequence[Slice], bases: Mapping[str, Tensor]) -> None:
        self._slices = slices
        self._bases = bases
        self._free: dict[str, nn.Parameter] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        for part in self._slices:
            key, module, device = part.matrix.key, part.matrix.module, part.matrix.weight.values.device
            self._free[key] = nn.Parameter(torch.zeros(part.shape, dtype=torch.float32, device=device))
            module.register_parameter(PARAMETER_NAME, self._free[key])
            undo.callback(delattr, module, PARAMETER_NAME)
            undo.enter_context(module.register_forward_hook(_AddDelta(part, self._bases.get(key))))
        return list(self._free.values())

    def deltas(self) -> dict[str, Delta]:
        found = {}
        for part in self._slices:
            key = part.matrix.key
            basis = self._bases.get(key)
            values = self._free[key].detach().cpu().double()
            # Twice: the fp32 basis is orthonormal only to 1e-7, and Adam can leave most of A inside its span.
            for _ in range(2):
                values = project_off(values, None if basis is None else basis.double())
            found[key] = Delta.on_slice(part, values.float(), basis)
        return found


class _AddDelta:
    def __init__(self, part: Slice, basis: Tensor | None) -> None:
        self._axis, self._index, self._basis = part.axis, part.index, basis

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        free = module.get_parameter(PARAMETER_NAME)
        # A user's trainer may have moved the model since the update was attached.
        self._index = self._index.to(free.device)
        self._basis = None if self._basis is None else self._basis.to(free.device)
        with torch.autocast(free.device.type, enabled=False):
            delta = project_off(free, self._basis).to(args[0].dtype)
        if self._axis == 0:
            return output.index_add(-1, self._index, (args[0] @ delta.T).to(output.dtype))
        return output + args[0].index_select(-1, self._index) @ delta.T


class DirectUpdate(Update):
    """Train some of `adapter.weights` themselves, in fp32."""

    def __init__(self, adapter: Adapter, keys: Iterable[str]) -> None:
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

    def __init__(self, adapter: Adapter, slices: Sequence[Slice], bases: Mapping[str, Tensor]) -> None:
        super().__init__(adapter, [part.matrix.key for part in slices])
        self._slices = slices
        self._bases = bases

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        parameters = super().attach(undo)
        for part in self._slices:
            weight = part.matrix.weight
            undo.enter_context(weight.parameter.register_hook(partial(torch.mul, weight.orient(part.mask()))))
            if (basis := self._bases.get(part.matrix.key)) is not None:
                projector = partial(self._project, weight, basis.to(weight.values.device))
                undo.enter_context(weight.parameter.register_hook(projector))
        return parameters

    def deltas(self) -> dict[str, Delta]:
        return {key: replace(delta, basis=self._bases.get(key)) for key, delta in super().deltas().items()}

    @staticmethod
    def _project(weight: Weight, basis: Tensor, gradient: Tensor) -> Tensor:
        return weight.orient(project_off(weight.orient(gradient), basis)).contiguous()
