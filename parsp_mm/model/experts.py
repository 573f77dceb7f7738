"""A layer's routed experts, seen as one wide FFN in which a neuron is silent on the tokens that go elsewhere.

A neuron's activation includes the router's weight. So attribution, regions and projections treat each expert on its own
tokens without knowing of experts. The router and the experts' input matrices stay frozen.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.model.weights import Weight

MODULE_NAME = "parsp_experts"


def can_be_opened(experts: nn.Module) -> bool:
    is_plain = not (getattr(experts, "has_bias", True) or getattr(experts, "has_post_expert_norm", False))
    return is_plain and bool(getattr(experts, "has_gate", False)) and not experts.is_transposed


class SideBySide(Weight):
    """[experts, out, in], as out x (experts * in)."""

    def orient(self, stored: Tensor) -> Tensor:
        return stored.transpose(0, 1).flatten(1)

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.parameter.shape
        return torch.Size([rows, experts * columns])

    def put(self, where: Any, values: Tensor) -> None:
        whole = self.values
        whole[where] = values.to(whole)
        self.parameter.data.copy_(whole.unflatten(1, (len(self.parameter), -1)).transpose(0, 1))


class WideOutput(nn.Module):
    """Stands where the wide FFN's output matrix would, for hooks. The experts themselves have made the product."""

    def forward(self, activations: Tensor, product: Tensor) -> Tensor:
        return product

    def attach(self, undo: ExitStack, experts: nn.Module) -> None:
        experts.add_module(MODULE_NAME, self)
        undo.callback(delattr, experts, MODULE_NAME)
        undo.enter_context(experts.register_forward_hook(_pass_through))


def _pass_through(experts: Any, args: tuple[Tensor, ...], output: Tensor) -> Any:
    wide = experts.get_submodule(MODULE_NAME)
    if not (wide._forward_hooks or wide._forward_pre_hooks):
        return output
    states, chosen, shares = args
    count, _, width = experts.down_proj.shape
    # Sorted by expert, so that each one's tokens are neighbours.
    order = chosen.flatten().argsort(stable=True)
    tokens, owners = order // chosen.shape[1], chosen.flatten()[order]
    own = states[tokens].split(owners.bincount(minlength=count).tolist())
    inner = torch.cat([nn.functional.linear(some, experts.gate_up_proj[at]) for at, some in enumerate(own)])
    active = (experts._apply_gate(inner) * shares.flatten()[order, None]).to(output.dtype)
    return wide(output.new_zeros(len(states), count, width).index_put((tokens, owners), active).flatten(1), output)
