"""While a task trains, a model's state dict is the trained model's, so that any trainer's checkpoint is one too."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import with_delta
from parsp_mm.protection.updates import Update

FOR_RESUMING = "parsp_resume."
State = dict[str, Tensor]


class Checkpoints:
    """Make it before the update is attached, which may rename modules."""

    def __init__(self, backbone: Backbone, identity: str) -> None:
        self._backbone, self._prefix = backbone, f"{FOR_RESUMING}{identity}."
        self._plain: State = backbone.model.state_dict(keep_vars=True)
        self._is_passing = False

    def attach(self, undo: ExitStack, update: Update, parameters: Sequence[nn.Parameter], *, mergeable: bool) -> None:
        self._update, self._parameters, self._mergeable = update, parameters, mergeable
        model = self._backbone.model
        undo.enter_context(model.register_state_dict_post_hook(_shared(self._on_save)))
        undo.enter_context(model.register_load_state_dict_pre_hook(_shared(self._on_load)))

    def _on_save(self, _: nn.Module, state: State, prefix: str, *__: Any) -> None:
        if self._is_passing:
            return
        weights, trained = self._backbone.weights, set(map(id, self._parameters))
        if self._mergeable:
            deltas = self._update.deltas()
            pending = [key for key in deltas if id(weights[key].parameter) not in trained]
            changed = {id(weights[key].parameter): with_delta(weights[key], deltas[key]) for key in pending}
        else:
            # No plain model is this one, so let `from_pretrained` fail on the shapes.
            changed = {id(matrix.weight.parameter): torch.zeros(1) for matrix in self._backbone.matrices}
        for name in [name for name in state if name.startswith(prefix)]:
            del state[name]
        state |= {prefix + name: changed.get(id(tensor), tensor.detach()) for name, tensor in self._plain.items()}
        state |= {f"{prefix}{self._prefix}{at}": one.detach().clone() for at, one in enumerate(self._parameters)}

    def _on_load(self, model: nn.Module, state: State, prefix: str, *_: Any) -> None:
        """Only what trains is taken. The checkpoint's weights have it merged in, and would count it twice."""
        given = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
        own = {name: tensor for name, tensor in given.items() if name.startswith(FOR_RESUMING)}
        # A shard may hold none of it, but a whole checkpoint must.
        is_whole = len(given) >= len(set(map(id, self._plain.values())))
        require(
            all(name.startswith(self._prefix) for name in own) and (bool(own) or not is_whole),
            "this checkpoint was not saved while this task trained on this model, so training cannot resume from it",
        )
        for name, tensor in own.items():
            self._parameters[int(name.removeprefix(self._prefix))].data.copy_(tensor)
        self._is_passing = True
        try:
            state |= model.state_dict(prefix=prefix)
        finally:
            self._is_passing = False


def _shared(hook: Callable[..., None]) -> Callable[..., None]:
    """A function, since torch marks its hooks with an attribute, which a method cannot take."""
    return lambda *arguments: hook(*arguments)
