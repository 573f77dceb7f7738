"""What other people's trainers need of a model inside `constrained`, through the hooks that their libraries offer."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from torch import nn

from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.quantised import is_packed

_references: dict[str, nn.Module] = {}
"""By the folder that stands for each."""


class ReferenceConfig(transformers.PreTrainedConfig):
    model_type = "parsp_reference"


class ParspReference(transformers.PreTrainedModel):
    config_class = ReferenceConfig

    @classmethod
    def from_pretrained(cls, *arguments: Any, **_: Any) -> Any:
        return _references[str(arguments[0])]


transformers.AutoConfig.register(ReferenceConfig.model_type, ReferenceConfig, exist_ok=True)
transformers.AutoModelForCausalLM.register(ReferenceConfig, ParspReference, exist_ok=True)


def frozen_twin(model: nn.Module) -> nn.Module:
    """Modules of its own over the same memory. Make it before an update is attached."""
    shared: dict[int, Any] = {
        id(one): one if is_packed(one) else nn.Parameter(one.data, False) for one in model.parameters()
    }
    return deepcopy(model, shared | {id(buffer): buffer for buffer in model.buffers()}).eval()


@contextmanager
def open_to_trainers(backbone: Backbone, reference: nn.Module) -> Iterator[None]:
    model = backbone.model
    with ExitStack() as undo:
        # Trainer refuses a quantised model that peft has not wrapped, and TRL would cast what trains to bf16.
        for flag in ("is_quantized", "is_loaded_in_4bit"):
            if getattr(model, flag, False):
                undo.callback(setattr, model, flag, True)
                setattr(model, flag, False)
        if find_spec("trl") and not backbone.task_heads:
            _name_after(reference, backbone, undo)
            undo.enter_context(backbone.decoder_module.register_forward_pre_hook(_refuse_vllm))
        yield


def _name_after(reference: nn.Module, backbone: Backbone, undo: ExitStack) -> None:
    """TRL loads a reference by the model's name, which would give the base model without any earlier task."""
    folder, config = undo.enter_context(TemporaryDirectory()), backbone.model.config
    backbone.processor.save_pretrained(folder)
    ReferenceConfig.from_dict({"architectures": [ParspReference.__name__], "auto_map": {}}).save_pretrained(folder)
    _references[folder] = reference
    undo.callback(_references.pop, folder)
    undo.callback(setattr, config, "_name_or_path", config._name_or_path)
    config._name_or_path = folder


def _refuse_vllm(*_: Any) -> None:
    """A trainer does not make itself known to its model, so it is looked for among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        trainer = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        require(
            not (isinstance(trainer, transformers.Trainer) and getattr(trainer.args, "use_vllm", False)),
            "TRL sends vLLM the frozen weights without this task's update, so it would never sample from what it "
            "trains. Set use_vllm=False.",
        )
