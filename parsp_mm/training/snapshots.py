"""A task in the middle of its training, saved so that it goes on as if unbroken."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.console import notice
from parsp_mm.scratch import Scratch


@dataclass
class History:
    """One loss per step and one validation loss per epoch."""

    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)

    @property
    def epochs_since_best(self) -> int:
        losses = self.validation_losses
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0


def save_snapshot(scratch: Scratch, optimiser: torch.optim.Optimizer, history: History, best: list[Tensor]) -> None:
    tensors = {f"parameter/{index}": one for index, one in enumerate(optimiser.param_groups[0]["params"])}
    state = optimiser.state_dict()["state"]
    moments = {f"{name}/{index}": value for index in state for name, value in state[index].items()}
    kept = {f"best/{index}": tensor for index, tensor in enumerate(best)}
    scratch.put("training", asdict(history), {**tensors, **moments, **kept})


def resume_snapshot(scratch: Scratch, optimiser: torch.optim.Optimizer) -> tuple[History, list[Tensor]]:
    """Returns the history, and the parameters of the best epoch so far."""
    found = scratch.get("training")
    if found is None:
        return History(), []
    history, tensors = History(**found[0]), found[1]
    notice(f"  resuming after step {len(history.losses)}")
    parameters = optimiser.param_groups[0]["params"]
    indices = range(len(parameters))
    assign(parameters, [tensors.pop(f"parameter/{index}") for index in indices])
    best = [tensors.pop(f"best/{index}") for index in indices if f"best/{index}" in tensors]
    state: dict[int, dict[str, Any]] = {}
    for key, value in tensors.items():
        name, index = key.split("/")
        state.setdefault(int(index), {})[name] = value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return history, best


@torch.no_grad()
def assign(parameters: list[nn.Parameter], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
