"""Load a model, after refusing from its config alone whatever cannot be served."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from huggingface_hub.errors import GatedRepoError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils.quantization_config import Mxfp4Config

from parsp_mm import ranks
from parsp_mm.console import notice, without_library_bars
from parsp_mm.errors import ModelError, ParspError, first_line, require, unknown
from parsp_mm.hashing import digest
from parsp_mm.model.adapter import Adapter, ClassifierAdapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.classifier_backbone import ClassifierBackbone
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.media_adapter import MediaAdapter
from parsp_mm.model.media_backbone import MediaBackbone
from parsp_mm.model.peft_models import base_of
from parsp_mm.model.quantised import is_mxfp4, is_nf4, is_packed, keep_trainable, loading_options
from parsp_mm.model.sharded import is_shard, shard, unaided
from parsp_mm.registry import adapters

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
KINDS = ((ClassifierAdapter, ClassifierBackbone), (MediaAdapter, MediaBackbone), (Adapter, Backbone))
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
NOTABLE_SHARE = 0.01
SPREAD = "spread"
UNTRAINED = "untrained:"
"""Before a model type, in place of a checkpoint's name."""


def choose_device(name: str) -> torch.device:
    # Under a launcher, each rank has a GPU of its own.
    if name == "auto" or (name == "cuda" and ranks.processes() > 1 and torch.cuda.is_available()):
        return torch.device(ranks.state().device)
    if name == SPREAD:
        require(ranks.processes() == 1, f"device '{SPREAD}' is one process over all GPUs; do not launch several")
        require(torch.cuda.is_available(), f"device '{SPREAD}' divides a model's layers among GPUs, and there is none")
        return torch.device("cuda", 0)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ParspError(f"device '{name}' is not available: {first_line(error)}") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """fp32 on CPUs, where bf16 can be a hundred times slower; bf16 on GPUs that have it."""
    if name == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    require(name in DTYPES, unknown("dtype", name, ["auto", *DTYPES]))
    return DTYPES[name]


def choose_adapter(adapter: str | type[Adapter], config: Any) -> type[Adapter]:
    """The adapter class for a config; the standard layout if `auto` finds none registered."""
    family = config.model_type
    if (quantisation := getattr(config, "quantization_config", None)) and not (is_nf4(config) or is_mxfp4(config)):
        kind = quantisation.get("quant_method") if isinstance(quantisation, dict) else type(quantisation).__name__
        raise ModelError(
            f"this '{family}' checkpoint is quantised ({kind}). Use the unquantised checkpoint, "
            "with `quantization: nf4` if it must be held in four bits."
        )
    if adapter == "auto" and (family in adapters.entries() or family in adapters.failures):
        adapter = family
    chosen = Adapter if adapter == "auto" else adapters.load(adapter) if isinstance(adapter, str) else adapter
    require(isinstance(chosen, type) and issubclass(chosen, Adapter), f"{adapter} is not a subclass of Adapter")
    if chosen.auto_class == Adapter.auto_class:
        _require_causal(config)
    return chosen


def _require_causal(config: Any) -> None:
    family = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"'{family}' is an encoder-decoder model; only decoder-only models can be trained")
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise ModelError(f"'{family}' is an encoder-only model: it cannot generate answers, so it cannot be trained")
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(f"'{family}' is not a causal language model, and has no adapter (see `parsp adapters`)")


def bind(adapter: str | type[Adapter], model: Any, processor: Any, **prompting: Any) -> Backbone:
    """Fit an adapter to a model, which may be one without weights."""
    chosen = choose_adapter(adapter, model.config)
    for name, weight in model.named_parameters():
        is_served = weight.dtype in DTYPES.values() or is_packed(weight)
        require(is_served, f"{name} is {weight.dtype}; load the model in float32 or bfloat16")
    keep_trainable(model)
    kind = next(kind for declared, kind in KINDS if issubclass(chosen, declared))
    if own := sorted(name for name in dir(chosen) if name[0] != "_" and hasattr(kind, name)):
        raise ModelError(f"{chosen.__name__} defines `{own[0]}`, which is no field of an adapter (docs/backbones.md)")
    try:
        backbone = kind(chosen(model, processor), **prompting)
    except AdapterError as error:
        if chosen is not Adapter:
            raise
        raise unregistered(model.config, error) from error
    if not ranks.is_sharded() or any(one.is_meta or is_shard(one) for one in model.parameters()):
        return backbone
    require(not backbone.is_quantised, "a quantised model cannot be sharded; launch without FSDP")
    shard(model, [layout.layer for layout in backbone.layouts])
    return kind(chosen(model, processor), **prompting)


def unregistered(config: Any, error: ParspError) -> ModelError:
    return ModelError(
        f"no adapter is registered for model type '{config.model_type}', and it does not have the standard layout, "
        f"so it needs one (docs/backbones.md). {error}"
    )


@contextmanager
def loading(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except (ParspError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub, transformers and safetensors share no kind of error.
        if isinstance(error.__cause__ or error, GatedRepoError):
            raise ParspError(
                f"model '{name}' is gated: accept its terms on the hub, and run `hf auth login`"
            ) from error
        is_remote = isinstance(error, OSError) and not Path(name).exists()
        advice = " Check the name and the connection; HF_HUB_OFFLINE=1 uses what is downloaded." if is_remote else ""
        raise ParspError(f"cannot load the {part} of model '{name}': {first_line(error)}{advice}") from error


def at_revision(name: str, revision: str | None) -> str:
    """The folder that holds a hub model's files as they were then."""
    if not revision or Path(name).exists():
        return name
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with loading(name, f"revision {revision}"):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            folder = Path(cached).parent
            if all((folder / file).is_file() for file in _weight_files(folder)):
                return str(folder)
        # The weights last, so that a folder that has all of them has everything.
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns="*/*"))
        return snapshot_download(name, revision=folder.name, allow_patterns=_weight_files(folder))


def base_place(name: str) -> str:
    """Of a peft adapter, its base model. Any other name stays."""
    return at_revision(*base) if (base := base_of(name)) else name


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    return (
        sorted({*json.loads(index.read_bytes())["weight_map"].values()}) if index.is_file() else ["model.safetensors"]
    )


def commit_of(name: str, revision: str | None) -> str | None:
    """Of a hub model that was just loaded: its files lie in a folder of that name."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    with suppress(HFValidationError):
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and not Path(name).exists():
            return Path(cached).parent.name
    return revision


def tokenizer_fingerprint(backbone: Backbone) -> str | None:
    """By what it does, since its files' form changes from one release of transformers to the next."""
    if backbone.task_heads:
        return None
    tokenizer = backbone.prompter.tokenizer
    return digest(sorted(tokenizer.get_vocab().items()), tokenizer(" Caf\u00e9's 1,024 Words\n\ttwice ")["input_ids"])


def load_config(name: str) -> Any:
    if Path(name).is_absolute() or name.startswith(".") or Path(name).exists():
        require((Path(name) / "config.json").is_file(), f"{name}: no model here (it has no config.json)")
    # A plug-in may bring its model's classes too.
    adapters.entries()
    if name.startswith(UNTRAINED):
        family = name.removeprefix(UNTRAINED)
        require(family in adapters.entries(), unknown("model type", family, adapters.entries()))
        return transformers.AutoConfig.for_model(family, id2label={})
    with loading(name, "config"):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_skeleton(
    name: str, adapter: str | type[Adapter], processor_options: Mapping[str, Any], **prompting: Any
) -> Backbone:
    """The adapter on a model without weights: enough to find a wrong path and to encode rows."""
    config = load_config(name := base_place(name))
    chosen = choose_adapter(adapter, config)
    with loading(name, "architecture"), init_empty_weights():
        model = chosen.build(config)
    # The layout first: its faults are the more telling ones.
    skeleton = bind(chosen, model, None, **prompting)
    with loading(name, "tokenizer"):
        skeleton.adapter.processor = chosen.load_processor(name, processor_options)
    if skeleton.task_heads:
        return skeleton
    tokenizer = getattr(skeleton.processor, "tokenizer", skeleton.processor)
    require(bool(tokenizer("a", add_special_tokens=False)["input_ids"]), f"model '{name}' has no tokenizer files")
    return skeleton


def load_weights(
    name: str, fitted: Backbone, dtype: str, device: str, seed: int = 0, quantization: str | None = None
) -> Any:
    """`fitted` is of the same architecture, and may have no weights. `seed` draws those of an untrained model."""
    require(base_place(name) == name, f"'{name}' is a peft adapter, from which only a run can start")
    place, auto_class = choose_device(device), fitted.auto_class
    head = next(path for path, module in fitted.model.named_modules() if module is fitted.head_module)
    options = loading_options(quantization, choose_dtype(dtype, place), [head, *fitted.frozen_encoders])
    require(not (options and fitted.task_heads), "quantization is for language models, not for classifiers")
    if is_unpacked := is_mxfp4(fitted.model.config):
        require(not options, f"model '{name}' is stored in MXFP4, and cannot be held in {quantization} as well")
    if name.startswith(UNTRAINED):
        return _draw_weights(name, auto_class, seed).to(place, choose_dtype(dtype, place)).eval()
    # Or transformers would ask the hub to convert a pickled checkpoint, and load the result.
    unconverted = patch_environment(disable_safetensors_conversion="1")
    # A model to be sharded stays in its mapped files until `bind` takes each rank's part.
    stays = not options and (place.type == "cpu" or ranks.is_sharded())
    options |= {"quantization_config": Mxfp4Config(dequantize=True)} if is_unpacked else {}
    with loading(name, "weights"), without_library_bars(), unconverted, unaided():
        # Safetensors only: other weight files are pickles.
        model, report = getattr(transformers, auto_class).from_pretrained(
            name,
            dtype=choose_dtype(dtype, place),
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            # Straight to the device, with no whole copy on the host.
            device_map="balanced" if device == SPREAD else None if stays else place,
            **options,
        )
    missing = sorted(report["missing_keys"])
    require(not missing, f"model '{name}' lacks weights, which would be left random: {', '.join(missing[:3])}")
    if (
        quantization
        and (whole := sum(one.numel() for one in model.parameters() if one.dim() == 3 and len(one) > 1))
        > NOTABLE_SHARE * model.num_parameters()
    ):
        notice(f"Warning: bitsandbytes cannot quantise fused experts, so {whole:,} weights keep their precision.")
    offloaded = {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) if device == SPREAD else set()
    require(not offloaded, f"model '{name}' does not fit on the GPUs, and offloaded weights cannot be trained")
    if is_unpacked:
        # transformers unpacks to bf16, whatever it is asked for. An adapter's card must say how to load this base.
        for weight in model.parameters():
            weight.data = weight.data.to(choose_dtype(dtype, place))
        model.was_mxfp4 = True
    return model.eval()


@torch.no_grad()
def _draw_weights(name: str, auto_class: str, seed: int) -> Any:
    """NumPy promises this generator's numbers for good, so a stored run can always draw its base model again."""
    model = getattr(transformers, auto_class).from_config(load_config(name), dtype=torch.float32)
    model.name_or_path, generator = name, np.random.RandomState(seed % 2**32)
    for weight in model.parameters():
        if weight.dim() > 1:
            bound = weight.shape[1:].numel() ** -0.5
            weight.copy_(torch.from_numpy(generator.uniform(-bound, bound, tuple(weight.shape))))
    return model
