"""A peft adapter as the start of a run: where its base is, and its factors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor, nn

from parsp_mm.errors import ParspError, first_line, require

CONFIG, WEIGHTS, TEMPLATE = "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"
# The others change the base's weights as they start.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
REMEDY = "Merge it with peft's merge_and_unload(), save that model, and start from there."

Factors = dict[nn.Module, tuple[Tensor, Tensor]]
"""The change of each module's weight is the first times the second."""


def adapter_file(name: str, file: str, revision: str | None = None) -> Path | None:
    if Path(name).exists():
        return found if (found := Path(name, file)).is_file() else None
    # If the hub cannot be asked, loading the name as a model says why.
    with suppress(Exception):
        return Path(hf_hub_download(name, file, revision=revision))
    return None


def base_of(name: str, revision: str | None = None) -> tuple[str, str | None] | None:
    """With its revision. None, if the name is not an adapter's."""
    with suppress(ValueError, OSError):
        if not Path(name).exists() and isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return None
    if (file := adapter_file(name, CONFIG, revision)) is None or adapter_file(name, "config.json", revision):
        return None
    try:
        config = json.loads(file.read_bytes())
        base, revision = config["base_model_name_or_path"] or "", config.get("revision")
        is_lost = not base or ((Path(base).is_absolute() or base.startswith(".")) and not Path(base).is_dir())
    except (ValueError, LookupError, TypeError) as error:
        raise ParspError(f"{file} is not a peft adapter's config: {first_line(error)}") from error
    require(not is_lost, f"{file}: its base model '{base}' is not there; name it in base_model_name_or_path")
    return base, revision


def with_adapter(model: Any, name: str, revision: str | None) -> Any:
    from peft import PeftModel

    weights = adapter_file(name, WEIGHTS, revision)
    require(weights is not None, f"adapter '{name}' has no {WEIGHTS}, and other weight files are pickles")
    assert weights is not None
    adapted = PeftModel.from_pretrained(model, weights.parent, torch_device="cpu")
    with safe_open(weights, framework="pt") as file:
        stored, used = len(file.keys()), sum("lora_" in one for one, _ in adapted.named_parameters())
    _require_plain(adapted)
    require(stored == used, f"adapter '{name}' has {stored} tensors, and its config {used}. {REMEDY}")
    return adapted


@contextmanager
def taken_off(model: Any) -> Iterator[tuple[Any, Factors]]:
    """The base model, and what its adapter added, if it has one. If the block fails, the adapter is put back."""
    if not (hasattr(model, "peft_config") and hasattr(model, "get_base_model")):
        yield model, {}
        return
    _require_plain(model)
    (name,), base, factors = model.active_adapters, model.get_base_model(), {}
    layers = {path: layer for path, layer in base.named_modules() if hasattr(layer, "lora_A")}
    for layer in (layer for layer in layers.values() if name in layer.lora_A):
        left, right = (side[name].weight.detach().float().cpu() for side in (layer.lora_B, layer.lora_A))
        factors[layer.get_base_layer()] = left * layer.scaling[name], right
    try:
        yield model.unload(), factors
    except BaseException:
        for path, layer in layers.items():
            base.set_submodule(path, layer)
        raise


def _require_plain(adapted: Any) -> None:
    config = adapted.active_peft_config
    require(config.peft_type == "LORA", f"a run starts from a LoRA adapter, not from {config.peft_type}. {REMEDY}")
    others = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters")
    used = [key for key in (*others, "layer_replication", "alora_invocation_tokens") if getattr(config, key, None)]
    used += ["bias"] * (config.bias != "none") + ["init_lora_weights"] * (config.init_lora_weights not in PLAIN_STARTS)
    layers = [layer for layer in adapted.modules() if hasattr(layer, "lora_embedding_A")]
    used += ["a variant of LoRA"] * (not used and any(layer.lora_variant for layer in layers))
    used += ["embeddings as targets"] * any(len(layer.lora_embedding_A) for layer in layers)
    require(not used, f"the adapter has {' and '.join(used)}, and a run starts only from plain LoRA. {REMEDY}")
    is_one = len(adapted.active_adapters) == 1 and not any(layer.merged or layer.disable_adapters for layer in layers)
    require(is_one, "a run starts from one adapter that is active, and not merged into its base")
