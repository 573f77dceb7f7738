"""The adapter: it declares where a family keeps its neurons and heads, and does nothing itself."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import transformers
from torch import nn


class Adapter:
    """The standard decoder layout. A subclass states only the fields in which its family differs.

    A field that depends on the checkpoint can be a property that reads `self.config`.
    """

    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    """The transformers class that loads the model."""

    holds_any_decoder: ClassVar[bool] = False
    """True: what this class does not declare comes from the adapter of the decoder's own family."""

    # Paths from the model.
    decoder: str | None = None
    """None: `get_decoder()`."""
    head: str | None = None
    """None: `get_output_embeddings()`."""
    frozen_encoders: tuple[str, ...] = ()
    """Towers and projectors, which no method may change."""

    # Paths from the decoder.
    layers: str = "layers"
    final_norm: str = "norm"

    # Paths from a layer.
    attn_in: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Query, key and value, or one fused matrix."""
    attn_out: str | None = "self_attn.o_proj"
    """None: the layer offers no heads."""
    attn_post_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    """The module whose input is the residual stream before the FFN. None: the layer itself (a parallel residual)."""
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str | None = "mlp.down_proj"
    """None: the layer offers no neurons."""
    mlp_post_norm: str | None = None
    mlp_scale_gate: str | None = None
    """A module whose sigmoid scales the FFN's output, as for a shared expert."""
    routed_experts: str | None = None
    """In a layer with no `mlp_out`, their neurons are the layer's."""
    after_blocks: str | None = None
    """In a layer that goes on after its FFN, the module whose input is the residual stream at that point."""
    layer_scale: str | None = None
    """A buffer by which the layer's output is multiplied."""

    # Fused matrices.
    qkv_order: str = "qkv"
    interleaved_qkv: bool = False
    """False: all queries, all keys, all values. True: that order repeats for each key-value head."""
    interleaved_mlp: bool = False
    """False: all gate rows, then all up rows. True: a neuron's rows are neighbours."""

    shares_prefixes: bool = True
    """Turned off by the check where a model's results would differ."""
    prompts_are_causal: bool = True
    """False, for a model with media: a prompt's tokens all attend to each other, which `token_type_ids` tells it."""

    unloaded_layers: tuple[str, ...] = ()
    """Keys of the config that count layers which transformers leaves out, so that an export has none."""

    # Wording.
    short_answer: str = "\nAnswer the question using a single word or phrase."
    """Follows a prompt that requests a short answer."""
    answer_opening: str = ""
    """Follows the chat template, for a model that must be told not to think first."""
    answer_closing: str = ""

    @classmethod
    def build(cls, config: Any) -> Any:
        """The architecture, with any weights."""
        return getattr(transformers, cls.auto_class).from_config(config, dtype=torch.float32, trust_remote_code=False)

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor
        self.config = model.config.get_text_config()

    @property
    def heads(self) -> int:
        return int(self.config.num_attention_heads)

    @property
    def kv_heads(self) -> int:
        return int(getattr(self.config, "num_key_value_heads", None) or self.heads)

    @property
    def residual_multiplier(self) -> float:
        return 1.0

    @property
    def logit_scale(self) -> float:
        return 1.0

    @property
    def logit_cap(self) -> float | None:
        return None

    def layer_fields(self, layer: nn.Module) -> Mapping[str, Any]:
        """The fields in which one layer differs from the rest."""
        return {}

    def exported_template(self, source: str) -> str:
        """For a processor that adds to what its template writes."""
        return source


class ClassifierAdapter(Adapter):
    """An image classifier. A subclass names `head` at the least."""

    auto_class = "AutoModelForImageClassification"
    shares_prefixes = False
    saves_processor = True

    @property
    def has_units(self) -> bool:
        """Whether `layers` are transformer layers, with the class read off their first position."""
        return False

    @property
    def positions(self) -> int:
        """Of one picture in those layers."""
        return 1

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, **options)

    def checkpoint_options(self) -> dict[str, Any]:
        """For `save_pretrained`."""
        return {}
