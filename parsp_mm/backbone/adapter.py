"""The adapter: where a family keeps its neurons and heads, and how an example becomes its inputs."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from parsp_mm.backbone.batches import Batch, Encoded, padded_batch, sent
from parsp_mm.backbone.blocks import Block, Matrix, Weight
from parsp_mm.backbone.decoding import decode_from_drafts, decode_plainly, greedy_config
from parsp_mm.backbone.layout import AdapterError, LayerLayout, find_module, linear_weight
from parsp_mm.backbone.lens import Lens
from parsp_mm.backbone.packing import TokenTree, exact_length, tree_attention
from parsp_mm.backbone.prompts import Prompter
from parsp_mm.backbone.task_heads import TaskHeads
from parsp_mm.console import without_library_bars
from parsp_mm.data import Example
from parsp_mm.errors import ParspError, require
from parsp_mm.metric import Prediction
from parsp_mm.registry import adapters

DEFAULT_MAX_TOKENS = 2048
_COMBINED: dict[tuple[type, type], type["Adapter"]] = {}


class Adapter:
    """The standard decoder layout. A subclass states only the fields in which its family differs.

    A field that depends on the checkpoint can be a property that reads `self.config`.
    """

    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    """The transformers class that loads the model."""

    medium: ClassVar[str | None] = None
    """The field of `Example` that it takes beside text."""

    task_heads: TaskHeads | None = None
    """Only a classifier has them."""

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
    """Their neurons have no module to hook, so they are in no region."""

    # Fused matrices.
    qkv_order: str = "qkv"
    interleaved_qkv: bool = False
    """False: all queries, all keys, all values. True: that order repeats for each key-value head."""
    interleaved_mlp: bool = False
    """False: all gate rows, then all up rows. True: a neuron's rows are neighbours."""

    shares_prefixes: bool = True
    """Turned off by the check where a model's results would differ."""

    # Wording.
    short_answer: str = "\nAnswer the question using a single word or phrase."
    """Follows a prompt that requests a short answer."""
    answer_opening: str = ""
    """Follows the chat template, for a model that must be told not to think first."""
    answer_closing: str = ""

    @classmethod
    def for_config(cls, config: Any) -> type["Adapter"]:
        """The class that serves this checkpoint."""
        return cls

    @classmethod
    def around(cls, decoder_config: Any) -> type["Adapter"]:
        """This class with the layout of the decoder's own family, for a model that can hold any decoder."""
        inner = adapters.entries().get(decoder_config.model_type, Adapter)
        if issubclass(cls, inner):
            return cls
        combined: type[Adapter] = type(cls.__name__, (cls, inner), {"__module__": cls.__module__})
        return _COMBINED.setdefault((cls, inner), combined)

    @classmethod
    def build(cls, config: Any) -> Any:
        """The architecture, with any weights."""
        return getattr(transformers, cls.auto_class).from_config(config, dtype=torch.float32, trust_remote_code=False)

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)

    def __init__(self, model: Any, processor: Any, *, system: str | None = None, max_tokens: int | None = None) -> None:
        self.model = model
        self.processor = processor
        self.config = model.config.get_text_config()
        self.shared_tree: TokenTree | None = None
        self._system = system
        self._max_tokens = max_tokens
        self.dtype: torch.dtype = model.dtype
        self._find_parts()

    def _find_parts(self) -> None:
        self.decoder_module = self._from_model("decoder") or self.model.get_decoder()
        self.head_module = self._from_model("head") or self.model.get_output_embeddings()
        if not isinstance(self.head_module, nn.Linear):
            raise AdapterError("`head`", "it must name the linear layer that gives the logits", self.model)
        self._find_layers()

    def _find_layers(self) -> None:
        model = self.model
        stack = find_module(self.decoder_module, self.layers, "layers", "the decoder")
        if not isinstance(stack, nn.ModuleList | nn.Sequential):
            raise AdapterError("`layers`", f"'{self.layers}' is not a list of layers", self.decoder_module)
        for path in self.frozen_encoders:
            if stack in find_module(model, path, "frozen_encoders", "the model").modules():
                raise AdapterError("`decoder` or `layers`", f"they lead into the frozen encoder '{path}'", model)
        self.final_norm_module = find_module(self.decoder_module, self.final_norm, "final_norm", "the decoder")
        self.layouts = [LayerLayout(self, index, layer) for index, layer in enumerate(stack)]
        self.blocks: list[Block] = [block for layout in self.layouts for block in layout.blocks]
        self.size = sum(weight.numel() for weight in stack.parameters() if weight.dim() > 1)
        """Entries of the layers' matrices, of which `sparsity` is a share."""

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

    # Examples in, answers out.

    def encode(self, example: Example, max_text_tokens: int | None = None, cut: str = "middle") -> Encoded:
        refused = " or ".join(kind for kind in ("image", "audio") if kind != self.medium)
        require(
            example.image is None and example.audio is None,
            f"{example.origin or 'the prompt'}: the {type(self).__name__} adapter takes no {refused}",
        )
        return self.prompter.encode(self.worded(example), max_text_tokens, cut)

    def worded(self, example: Example) -> Example:
        """The example with its request and its answer in the model's own words."""
        require(example.request in ("", "short-answer"), f"{example.origin or 'the prompt'}: a place needs an image")
        prompt = example.prompt + (self.short_answer if example.request else "")
        return replace(example, prompt=prompt, answer=example.answer and example.answer + self.answer_closing)

    def render(self, example: Example) -> str:
        return self.prompter.render(self.worded(example))

    def read(self, example: Example, text: str) -> Prediction:
        """From the model's own words back to an answer."""
        return Prediction(text=text.partition(self.answer_closing)[0] if self.answer_closing else text)

    def prepare(self, rows: Sequence[Encoded]) -> None:
        """Do ahead of time what these rows' batches would otherwise wait for."""

    def embed(self, inputs: dict[str, Any], rows: Sequence[Encoded], places: Sequence[Tensor]) -> dict[str, Any]:
        """Add the rows' media to the inputs of their tokens, which lie at these flat places."""
        return inputs

    def media_probes(self) -> list[Example]:
        """Rows with media, for the check."""
        return []

    def general_examples(self) -> list[Example]:
        """What to protect when a run has no anchor."""
        pairs = json.loads(resources.files(__package__).joinpath("general_prompts.json").read_text("utf-8"))
        fitting = []
        for prompt, answer in pairs:
            with suppress(ParspError):
                self.encode(example := Example(prompt, answer))
                fitting.append(example)
        return fitting

    def probe_rows(self) -> list[Encoded]:
        """What the check runs on: rows that differ in length and share a start, of tokens that differ.

        Drawn from the vocabulary, since a small tokenizer may turn every word of a real text into the same token.
        """
        tokenizer, generator = self.prompter.tokenizer, random.Random(0)
        size = min(len(tokenizer), self.head_module.out_features)
        ordinary = sorted(set(range(size)) - set(tokenizer.added_tokens_decoder)) or range(size)
        start, *rests = (tuple(generator.choices(ordinary, k=count)) for count in (5, 11, 7, 9))
        return [Encoded(start + rest[:-4], rest[-4:]) for rest in rests]

    @contextmanager
    def batch(self, rows: Sequence[Encoded], *, plain: bool = False) -> Iterator[Batch]:
        """The model's inputs for these rows. Run the forward and the backward pass inside."""
        if not plain and self._can_share(max(row.length for row in rows)):
            tree = self.shared_tree or TokenTree(self.device)
            inputs, places = tree.grow([row.inputs for row in rows], [len(row.targets) for row in rows])
            batch = Batch(rows, self.embed(inputs, rows, places), places)
            with tree_attention(self.config):
                yield batch
        else:
            batch = padded_batch(rows, self.prompter.filler, self.device)
            yield replace(batch, inputs=self.embed(batch.inputs, rows, batch.positions))

    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """The model's own logits in fp32, with the head applied at these flat positions only."""

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, -2).index_select(0, sent(positions, args[0].device))[None]

        with self.head_module.register_forward_pre_hook(narrow):
            logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits[0].float()

    @torch.no_grad()
    def answer(self, rows: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        longest = max(len(row.prompt) for row in rows)
        if longest + max_new_tokens - 1 > self._context:
            if len(rows) > 1:
                return [text for row in rows for text in self.answer([row], max_new_tokens)]
            max_new_tokens = self._context - longest + 1
        decode = decode_from_drafts if self._can_share(longest + max_new_tokens) else decode_plainly
        return [self.prompter.decode(tokens) for tokens in decode(self, rows, max_new_tokens)]

    @contextmanager
    def sharing_prompts(self) -> Iterator[None]:
        """Passes without gradients inside the block compute a prompt only once. Only answer positions can be read."""
        self.shared_tree = TokenTree(self.device, past={})
        try:
            yield
        finally:
            self.shared_tree = None

    def set_training(self, mode: bool) -> None:
        self.decoder_module.train(mode)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout, whatever mode a user's loop has left the model in."""
        was_training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(was_training)

    def save(self, folder: Path) -> None:
        """A plain checkpoint, set to decode as it was scored."""
        with without_library_bars():
            self.model.save_pretrained(folder)
        greedy_config(self).save_pretrained(folder)
        self.processor.save_pretrained(folder)

    # Derived from the above.

    @property
    def device(self) -> torch.device:
        return torch.device(self.head_module.weight.device)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def prompter(self) -> Prompter:
        stops = self.model.generation_config.eos_token_id
        return Prompter(self.processor, stops, self._system, self._limit, self.answer_opening)

    @property
    def encoding_key(self) -> tuple[object, ...]:
        """Adapters that agree in this encode alike."""
        tokenizer = self.prompter.tokenizer
        return type(self), tokenizer.name_or_path, str(tokenizer.init_kwargs), self._system, self.prompter.limit

    @property
    def is_tied(self) -> bool:
        return self.head_module.weight is self.model.get_input_embeddings().weight

    def lens(self) -> Lens:
        return Lens.build(self.final_norm_module, self.head_module, self.logit_scale, self.logit_cap)

    def lens_for(self, row: Encoded) -> Lens:
        return self.lens()

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for block in self.blocks for matrix in block.matrices]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Every weight that a method may change, under the key by which a stored run knows it."""
        found = {matrix.key: matrix.weight for matrix in self.matrices}
        seen = {id(weight.parameter) for weight in found.values()}
        seen |= {id(frozen) for path in self.frozen_encoders for frozen in self.model.get_submodule(path).parameters()}
        for prefix, part in (("decoder", self.decoder_module), ("head", self.head_module)):
            for path, module in part.named_modules(prefix=prefix):
                for name, parameter in module.named_parameters(prefix=path, recurse=False):
                    if id(parameter) not in seen:
                        seen.add(id(parameter))
                        linear = linear_weight(module)
                        found[name] = linear if linear and linear.parameter is parameter else Weight(parameter)
        return found

    @property
    def _limit(self) -> int:
        return min(self._max_tokens or DEFAULT_MAX_TOKENS, self._context)

    @property
    def _context(self) -> int:
        return int(getattr(self.config, "max_position_embeddings", None) or 10**9)

    def _can_share(self, length: int) -> bool:
        return self.shares_prefixes and length <= exact_length(self.config)

    def _from_model(self, field: str) -> Any:
        path = getattr(self, field)
        return None if path is None else find_module(self.model, path, field, "the model")
