"""A base model in four bits, through bitsandbytes. It is never quantised again: what it learns is kept beside it."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from parsp_mm.errors import require, require_installed, unknown
from parsp_mm.model.weights import Remainder, Weight, shape_of

QUANTIZATIONS = ("nf4",)


def loading_options(quantization: str | None, dtype: torch.dtype, apart: Iterable[str]) -> dict[str, Any]:
    """For `from_pretrained`. The modules at the paths `apart` keep their precision."""
    if quantization is None:
        return {}
    require(quantization in QUANTIZATIONS, unknown("quantization", quantization, QUANTIZATIONS))
    require_installed("bitsandbytes", "quantization")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=list(apart)
    )
    return {"quantization_config": config}


def is_mxfp4(config: Any) -> bool:
    """Of a checkpoint. It is unpacked as it loads, since its kernels have no backward pass."""
    found = getattr(config, "quantization_config", None)
    return isinstance(found, dict) and found.get("quant_method") == "mxfp4"


def is_packed(parameter: Tensor) -> bool:
    return hasattr(parameter, "quant_state")


def is_nf4(config: Any) -> bool:
    """Of a model that is loaded. A checkpoint's config has a dict here."""
    found = getattr(config, "quantization_config", None)
    return isinstance(found, BitsAndBytesConfig) and found.load_in_4bit and found.bnb_4bit_quant_type == "nf4"


def plain_values(parameter: Tensor) -> Tensor:
    if not is_packed(parameter):
        return parameter.detach()
    from bitsandbytes.functional import dequantize_4bit

    values: Tensor = dequantize_4bit(parameter.data, vars(parameter)["quant_state"])
    return values


class Quantised(Weight):
    """Four bits an entry, which are never written: its whole change is its remainder."""

    @property
    def values(self) -> Tensor:
        return plain_values(self.parameter)

    @property
    def shape(self) -> torch.Size:
        return shape_of(self.parameter)

    def put(self, where: Any, values: Tensor) -> None:
        """Its stored values stay as they are."""

    def total(self, device: torch.device) -> Tensor:
        return (self.remainder or Remainder()).whole(self.shape, device)

    def set_total(self, total: Tensor) -> None:
        self.remainder = Remainder.of(total)

    def serve(self, module: nn.Module) -> None:
        """For good: without its remainder the model would have learned nothing."""
        module.register_forward_hook(self.hook())


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes would repack each weight for inference alone at its first use."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def unquantised(model: Any, weights: Iterable[Weight]) -> Any:
    """A plain model on the CPU that computes what this one does."""
    del (config := deepcopy(model.config)).quantization_config
    exact = {id(weight.parameter): weight for weight in weights if isinstance(weight, Quantised)}
    kept = model.state_dict().keys()
    state = {name: buffer.cpu() for name, buffer in model.named_buffers(remove_duplicate=False) if name in kept}
    for name, one in model.named_parameters(remove_duplicate=False):
        values = exact[id(one)].exact() if id(one) in exact else plain_values(one)
        state[name] = values.to("cpu", model.dtype)
    return type(model).from_pretrained(None, config=config, state_dict=state, dtype=model.dtype)
