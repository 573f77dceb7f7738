"""Several processes under `accelerate launch`. With one, there is nothing to divide or to wait for.

All ranks run the same code in step. They divide rows, agree on every result, and leave all writing to the first.
If the weights are sharded, every pass needs every rank, so they divide only the rows of a training step,
and the layers whose statistics they take.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from parsp_mm.errors import ParspError, require

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

SHARDING = "ACCELERATE_USE_FSDP"
_is_alone = ContextVar("is_alone", default=False)
_is_in_step = ContextVar("is_in_step", default=False)


def processes() -> int:
    return 1 if _is_alone.get() else int(os.environ.get("WORLD_SIZE", 1))


def count() -> int:
    """Among how many the work at hand is divided."""
    return 1 if is_sharded() and not _is_in_step.get() else processes()


def index() -> int:
    return int(os.environ.get("RANK", 0)) if processes() > 1 else 0


def is_sharded() -> bool:
    return processes() > 1 and _is_set(SHARDING)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def require_known_launcher() -> None:
    require(not _is_set("ACCELERATE_USE_DEEPSPEED"), "DeepSpeed is not supported. Launch with --use_fsdp, or without.")


def leave_launcher() -> None:
    """From here on, this process is as one that was started alone, on its own GPU. It must not have used one yet."""
    own, visible = os.environ.get("LOCAL_RANK", "0"), os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = own if visible is None else "".join(visible.split(",")[int(own) :][:1])
    for variable in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK"):
        os.environ.pop(variable, None)


@contextmanager
def in_step() -> Iterator[None]:
    """Inside, ranks make equally many passes, so even sharded ones can have rows of their own."""
    token = _is_in_step.set(True)
    try:
        yield
    finally:
        _is_in_step.reset(token)


@cache
def state() -> Any:
    import torch
    from accelerate import PartialState

    require_known_launcher()
    # Left to itself, accelerate would run each process on a machine without GPUs as if it were the only one.
    return PartialState(cpu=True) if processes() > 1 and not torch.accelerator.is_available() else PartialState()


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part, of neighbours. It may be empty."""
    own = index() % count()
    return items[len(items) * own // count() : len(items) * (own + 1) // count()]


def gather(own: T) -> list[T]:
    """Every rank's, in their order."""
    if count() == 1:
        return [own]
    from accelerate.utils import gather_object

    state()
    return list(gather_object([own]))


def share_of_layers(items: Sequence[T]) -> Sequence[T]:
    """As `share`, for statistics. Sharded ranks divide those too, since each can watch other layers in one pass."""
    with in_step():
        return share(items)


def gather_layers(own: Mapping[str, T]) -> dict[str, T]:
    """What all ranks found for their layers."""
    with in_step():
        return {name: one for part in gather(own) for name, one in part.items()}


def total(own: "Tensor") -> "Tensor":
    if count() == 1:
        return own
    from accelerate.utils import reduce

    summed: Tensor = reduce(own.to(state().device), "sum")
    return summed.to(own.device)


def on_first(work: Callable[[], T]) -> T:
    """The first rank does it alone, once all have come this far. All get its result, or its message."""
    if processes() == 1:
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


def once(work: Callable[[], T]) -> T:
    """As `on_first`, for work that runs the model."""
    if not is_sharded():
        return on_first(work)
    result = work()
    # Devices may round differently, and ranks must agree to the bit.
    return on_first(lambda: result)
