"""Several processes under `accelerate launch`. With one, there is nothing to divide or to wait for.

All ranks run the same code in step. They divide rows, agree on every result, and leave all writing to the first.
"""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from parsp_mm.errors import ParspError, require

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

SHARDING = {"FSDP": "ACCELERATE_USE_FSDP", "DeepSpeed": "ACCELERATE_USE_DEEPSPEED"}
_is_alone = ContextVar("is_alone", default=False)


def count() -> int:
    return 1 if _is_alone.get() else int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def require_whole_weights() -> None:
    for name, variable in SHARDING.items():
        require(
            os.environ.get(variable, "").lower() != "true",
            f"{name} is not supported: a projection needs whole matrices. Launch with plain DDP.",
        )


@cache
def state() -> Any:
    import torch
    from accelerate import PartialState

    require_whole_weights()
    # Left to itself, accelerate would run each process on a machine without GPUs as if it were the only one.
    return PartialState(cpu=True) if count() > 1 and not torch.accelerator.is_available() else PartialState()


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part, of neighbours. It may be empty."""
    return items[len(items) * index() // count() : len(items) * (index() + 1) // count()]


def gather(own: T) -> list[T]:
    """Every rank's, in their order."""
    if count() == 1:
        return [own]
    from accelerate.utils import gather_object

    state()
    return list(gather_object([own]))


def total(own: "Tensor") -> "Tensor":
    if count() == 1:
        return own
    from accelerate.utils import reduce

    summed: Tensor = reduce(own.to(state().device), "sum")
    return summed.to(own.device)


def on_first(work: Callable[[], T]) -> T:
    """The first rank does it alone, once all have come this far. All get its result, or its message."""
    if count() == 1:
        return work()
    from accelerate.utils import broadcast_object_list

    state().wait_for_everyone()
    outcome: list[Any] = [None, None]
    if index() == 0:
        token = _is_alone.set(True)
        try:
            outcome[0] = work()
        except ParspError as error:
            outcome[1] = str(error)
        finally:
            _is_alone.reset(token)
    result: T
    result, message = broadcast_object_list(outcome)
    require(message is None, message)
    return result
