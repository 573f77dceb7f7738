"""A trainer's reference model is the model as it stood when the task began, and shares the frozen weights."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

LOADER = "create_model_from_path"
_references: dict[str, nn.Module] = {}
"""By the name that the model in training was loaded under."""


def frozen_twin(model: nn.Module) -> nn.Module:
    """Modules of its own over the same memory. Make it before an update is attached."""
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()}
    return deepcopy(model, shared | {id(buffer): buffer for buffer in model.buffers()}).eval()


@contextmanager
def as_default_reference(reference: Any) -> Iterator[None]:
    """Left alone, TRL loads a reference by the model's name, which is the base model without any earlier task."""
    if find_spec("trl"):
        import_module("trl.trainer.utils")
        for module in [module for name, module in sys.modules.items() if name.startswith("trl.")]:
            if (load := vars(module).get(LOADER)) and not hasattr(load, "knows_references"):
                setattr(module, LOADER, _preferring_references(load))
    _references[name := reference.config._name_or_path] = reference
    try:
        yield
    finally:
        _references.pop(name, None)


def _preferring_references(load: Callable[..., Any]) -> Callable[..., Any]:
    # It stays for good, since a trainer that is first imported during a task keeps what it found.
    @wraps(load)
    def find(model_id: str, *arguments: Any, **options: Any) -> Any:
        return _references[model_id] if model_id in _references else load(model_id, *arguments, **options)

    vars(find)["knows_references"] = True
    return find
