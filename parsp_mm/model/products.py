"""Multiply matrices on the CPU in fp32, through oneDNN.

Torch's default, MKL, runs at half the rate on some AMD processors. And a CPU without bf16 is ten times slower in it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.model.blocks import override_forward
from parsp_mm.model.quantised import is_packed, plain_values
from parsp_mm.model.weights import has_bfloat16, shape_of

# Below this many weights, preparing a kernel for each new shape costs more than it saves.
SMALLEST = 2**16


def large_linears(model: nn.Module) -> list[nn.Linear]:
    linears = [one for one in model.modules() if isinstance(one, nn.Linear)]
    known = [one for one in linears if type(one) is nn.Linear or is_packed(one.weight)]
    return [one for one in known if shape_of(one.weight).numel() >= SMALLEST]


@contextmanager
def through_onednn(linears: Sequence[nn.Linear]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in linears if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled else ():
            is_served = _computes_in(module) == torch.float32 or not has_bfloat16()
            if module.weight.is_cpu and is_served and "forward" not in vars(module):
                override_forward(undo, module, partial(_forward, module))
        yield


def _computes_in(module: nn.Linear) -> torch.dtype:
    return getattr(module, "compute_dtype", None) or module.weight.dtype


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    dtype = _computes_in(module)
    if (torch.is_autocast_enabled("cpu") and dtype == torch.float32) or not inputs.numel():
        return type(module).forward(module, inputs)
    # bitsandbytes answers in the type that it is given.
    product: Tensor = _Product.apply(inputs if is_packed(module.weight) else inputs.to(dtype), module.weight)
    return product if module.bias is None else product + module.bias.to(product.dtype)


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left.float(), right.float(), None, "none", [], "")
    return product.to(left.dtype)


class _Product(torch.autograd.Function):
    """A quantised weight is unpacked again on the way back, so that no pass holds the whole model unpacked."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, None if is_packed(weight) else weight)
        # Saved tensors may come back without their attributes.
        context.packed = weight if is_packed(weight) else None
        return _times_transposed(inputs, plain_values(weight))

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (to_inputs, to_weight) = context.saved_tensors, context.needs_input_grad
        weight = plain_values(context.packed) if weight is None else weight
        return (
            _times_transposed(errors, weight.T) if to_inputs else None,
            _times_transposed(errors.flatten(0, -2).T, inputs.flatten(0, -2).T) if to_weight else None,
        )
