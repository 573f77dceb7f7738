"""What the methods that peft implements have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.updates import Update


class PeftUpdate(Update):
    """Wraps some of the decoder's FFN and attention matrices, or all of them."""

    def __init__(self, backbone: Backbone, only: Sequence[Matrix] = ()) -> None:
        self._model = backbone.model
        self._matrices = {
            one.module: one for one in only or (one for block in backbone.places for one in block.matrices)
        }
        self.is_transposed = any(matrix.weight.transposed for matrix in self._matrices.values())
        self.layers: dict[str, Any] = {}
        """peft's wrappers, by weight key."""

    @abstractmethod
    def config(self, target_modules: str) -> Any: ...

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        import peft

        # Whole paths, since towers reuse the decoder's names.
        paths = {
            path: self._matrices[module] for path, module in self._model.named_modules() if module in self._matrices
        }
        wrapped: Any = peft.get_peft_model(self._model, self.config("|".join(paths)))
        undo.callback(wrapped.unload)
        self.layers = {matrix.key: self._model.get_submodule(path) for path, matrix in paths.items()}
        for layer in self.layers.values():
            layer.register_forward_pre_hook(_spare_casts)
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]


def _spare_casts(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """peft would widen each input to fp32, only for autocast to narrow it again."""
    layer.cast_input_dtype_enabled = not torch.is_autocast_enabled(inputs[0].device.type)
