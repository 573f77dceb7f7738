"""A model bound to its adapter: its blocks and weights, and the way from an example to its logits."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from parsp_mm.console import without_library_bars
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Prediction
from parsp_mm.errors import ParspError, naming, require
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.batches import Batch, Encoded, padded_batch, plan_passes, plan_shared_passes, sent
from parsp_mm.model.blocks import Block, Matrix
from parsp_mm.model.encoders import encoder_blocks
from parsp_mm.model.fingerprints import fingerprint
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.layout import AdapterError, LayerLayout, find_module, linear_weight
from parsp_mm.model.lens import Lens
from parsp_mm.model.packing import TokenTree, exact_length, tree_attention
from parsp_mm.model.past import Past
from parsp_mm.model.products import large_linears, through_onednn
from parsp_mm.model.prompts import Prompter, Prompting
from parsp_mm.model.quantised import Quantised, unquantised
from parsp_mm.model.task_heads import TaskHeads
from parsp_mm.model.weights import Kernel, Remainder, Weight, shape_of
from parsp_mm.registry import adapters

BOOKKEEPING = ("transformers_version", "architectures", "_name_or_path", "dtype", "use_cache")
"""Keys of a model's config that are no part of what it computes from its weights."""


class Backbone:
    """The adapter's declarations can be read from it too."""

    task_heads: TaskHeads | None = None
    """Only a classifier has them."""
    encoder_blocks: Sequence[Block] = ()
    """The linear layers of those towers and projectors that learn."""

    def __init__(self, adapter: Adapter, **prompting: Any) -> None:
        self.adapter = adapter
        self.model, self.config = adapter.model, adapter.config
        family = adapters.entries().get(self.config.model_type) if adapter.holds_any_decoder else None
        self._of_decoder: Adapter = family(adapter.model, adapter.processor) if family else adapter
        self.shares_prefixes: bool = self.__getattr__("shares_prefixes")
        self.shared_tree: TokenTree | None = None
        self.kept_prompts: KeptPrompts | None = None
        self.prompting = Prompting(**prompting)
        self.dtype: torch.dtype = self.model.dtype
        self._is_exact = False
        self._find_parts()

    def __getattr__(self, name: str) -> Any:
        adapter = object.__getattribute__(self, "adapter")
        is_own = any(name in vars(one) for one in (adapter, *type(adapter).__mro__) if one is not Adapter)
        return getattr(adapter if is_own else object.__getattribute__(self, "_of_decoder"), name)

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
        self.layouts = [LayerLayout(self.__getattr__, index, layer) for index, layer in enumerate(stack)]
        self.blocks: list[Block] = [block for layout in self.layouts for block in layout.blocks]
        for matrix in (matrix for block in self.blocks for matrix in block.matrices):
            if isinstance(matrix.weight, Quantised):
                matrix.weight.serve(matrix.module)
        self.size = sum(shape.numel() for shape in map(shape_of, stack.parameters()) if len(shape) > 1)
        """Entries of the layers' matrices, of which `sparsity` is a share."""

    # Examples in, answers out.

    def encode(self, example: Example, max_text_tokens: int | None = None, cut: str = "middle") -> Encoded:
        return self._one_row(example, max_text_tokens, cut)

    def windows(
        self, example: Example, max_text_tokens: int | None = None, cut: str = "middle", *, thinks: bool = False
    ) -> list[Encoded]:
        """As `encode`, but a document or a conversation may become several rows, and loses nothing."""
        if not (example.messages or example.is_document):
            return [self._one_row(example, max_text_tokens, cut, thinks)]
        with naming(example.origin):
            return list(map(self._checked, self.prompter.windows(self.worded(example), self.with_media, thinks)))

    def _one_row(self, example: Example, max_text_tokens: int | None, cut: str, thinks: bool = False) -> Encoded:
        with naming(example.origin or "the prompt"):
            row = self.prompter.encode(self.worded(example), max_text_tokens, cut, self.with_media, thinks)
            return self._checked(row)

    @property
    def media(self) -> Mapping[str, Any]:
        """The adapter's parts, by kind."""
        return {}

    def with_media(self, example: Example, row: Encoded) -> Encoded:
        return row

    def _checked(self, row: Encoded) -> Encoded:
        if (highest := max(row.tokens)) >= self.head_module.out_features:
            name = self.prompter.tokenizer.convert_ids_to_tokens(highest)
            raise ParspError(f"the model has no embedding for the token {name!r}; resize its embeddings first")
        return row

    def worded(self, example: Example) -> Example:
        """The example with its request and its answer in the model's own words."""
        for kind, _ in example.files:
            require(kind in self.media, f"the {type(self.adapter).__name__} adapter takes no {kind}")
        require(example.request in ("", "short-answer"), "a place needs an image")
        prompt = example.prompt + (self.short_answer if example.request else "")
        return replace(example, prompt=prompt, answer=example.answer and example.answer + self.answer_closing)

    def render(self, example: Example) -> str:
        return self.prompter.render(self.worded(example))

    def read(self, example: Example, text: str) -> Prediction:
        """From the model's own words back to an answer."""
        text = self.prompter.read(example, text)
        return Prediction(text=text.partition(self.answer_closing)[0] if self.answer_closing else text)

    def prepare(self, rows: Sequence[Encoded]) -> None:
        """Do ahead of time what these rows' batches would otherwise wait for."""

    def embed(self, inputs: dict[str, Any], rows: Sequence[Encoded], places: Sequence[Tensor]) -> dict[str, Any]:
        """Add the rows' media to the inputs of their tokens, which lie at these flat places."""
        return inputs

    def media_probes(self) -> list[Example]:
        """Rows with media, for the check."""
        return []

    def made_up_requests(self, seeds: range) -> dict[str, list[Example]]:
        """For each kind of medium that the model takes, one for each seed."""
        return {}

    def probe_rows(self) -> list[Encoded]:
        """What the check runs on: rows that differ in length and share a start, of tokens that differ.

        Drawn from the vocabulary, since a small tokenizer may turn every word of a real text into the same token.
        """
        tokenizer, generator = self.prompter.tokenizer, random.Random(0)
        size = min(len(tokenizer), self.head_module.out_features)
        ordinary = sorted(set(range(size)) - set(tokenizer.added_tokens_decoder)) or range(size)
        start, *rests = (tuple(generator.choices(ordinary, k=count)) for count in (5, 11, 7, 9))
        return [Encoded.of(start + rest[:-4], rest[-4:]) for rest in rests]

    @contextmanager
    def batch(self, rows: Sequence[Encoded], *, plain: bool = False) -> Iterator[Batch]:
        """The model's inputs for these rows. Run the forward and the backward pass inside."""
        if not plain and self.can_share(max(row.length for row in rows), rows):
            if kept := (self.kept_prompts if self.kept_prompts and self.kept_prompts.holds(rows) else None):
                inputs, places = kept.answers(rows)
            else:
                tree, fresh = self.shared_tree or TokenTree(self.device), [row.answer_length for row in rows]
                inputs, places = tree.grow([row.inputs for row in rows], fresh)
            batch = Batch(rows, self.embed(inputs, rows, places), places)
            with self.computing(), tree_attention(self.config), ExitStack() as undo:
                if kept:
                    kept.skip_frozen_layers(rows, undo)
                yield batch
        else:
            batch = padded_batch(rows, self.prompter.filler, self.device)
            with self.computing():
                yield replace(batch, inputs=self.embed(batch.inputs, rows, batch.positions))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around the passes that we make ourselves."""
        with self.exactly(), through_onednn(self._large_linears):
            yield

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Inside, matrices compute with their weights' remainders too, and opened experts can be hooked."""
        with ExitStack() as undo:
            if not self._is_exact:
                undo.callback(setattr, self, "_is_exact", False)
                self._is_exact = True
                for wide, experts in filter(None, (layout.opened_experts for layout in self.layouts)):
                    wide.attach(undo, experts)
                for matrix in self.matrices:
                    if matrix.weight.remainder is not None and not isinstance(matrix.weight, Kernel | Quantised):
                        undo.enter_context(matrix.module.register_forward_hook(matrix.weight.hook()))
            yield

    def mixing_types(self) -> torch.autocast:
        """Trained weights are fp32 even in a bf16 model.

        This overrides accelerate's own setting, which is one per process and may be left over from a user's trainer.
        """
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def open_experts(self) -> None:
        for layout in self.layouts:
            layout.open_experts()
        self.blocks = [block for layout in self.layouts for block in layout.blocks]
        self._forget_matrices()

    def open_encoders(self, paths: Sequence[str]) -> None:
        self.encoder_blocks = encoder_blocks(self.model, self.frozen_encoders, paths)
        self._forget_matrices()

    def _forget_matrices(self) -> None:
        for name in ("matrices", "weights"):
            vars(self).pop(name, None)

    @property
    def places(self) -> list[Block]:
        """All that can learn."""
        return [*self.blocks, *self.encoder_blocks]

    def processor_fingerprint(self) -> dict[str, list[float]]:
        return {}

    @property
    def is_quantised(self) -> bool:
        return any(isinstance(matrix.weight, Quantised) for matrix in self.matrices)

    def keep_remainders(self) -> None:
        """From now on, changes add up in fp32 whatever the weights' type."""
        for weight in self.weights.values():
            if weight.parameter.dtype != torch.float32 and weight.remainder is None:
                weight.remainder = Remainder()

    def fingerprint(self) -> str:
        changed = [one for one in self.weights.values() if isinstance(one, Quantised) and one.has_remainder]
        return fingerprint(self.model, [one.remainder.values for one in changed if one.remainder])

    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """The model's own logits in fp32, with the head applied at these flat positions only."""

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, -2).index_select(0, sent(positions, args[0].device))[None]

        with self.head_module.register_forward_pre_hook(narrow):
            logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits[0].float()

    @contextmanager
    def sharing_prompts(self) -> Iterator[None]:
        """Passes without gradients inside the block compute a prompt only once. Only answer positions can be read."""
        self.shared_tree = TokenTree(self.device, Past())
        try:
            yield
        finally:
            self.shared_tree = None

    @contextmanager
    def keeping(self, prompts: KeptPrompts | None) -> Iterator[None]:
        """Inside, a batch of rows whose prompts are kept computes only their answers."""
        usual, self.kept_prompts = self.kept_prompts, prompts
        try:
            yield
        finally:
            self.kept_prompts = usual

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
            (unquantised(self.model, self.weights.values()) if self.is_quantised else self.model).save_pretrained(
                folder
            )
        self.greedy_config.save_pretrained(folder)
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
        return Prompter(self.processor, stops, self.prompting, self.context, self.answer_opening)

    @property
    def greedy_config(self) -> GenerationConfig:
        """Without the sampling and the repetition penalty that a checkpoint may ship with."""
        start, stops = self.model.generation_config.bos_token_id, self.prompter.stop_tokens
        return GenerationConfig(
            bos_token_id=start,
            eos_token_id=stops,
            pad_token_id=self.prompter.filler,
            do_sample=False,
            repetition_penalty=1.0,
        )

    @property
    def encoding_key(self) -> tuple[object, ...]:
        """Adapters that agree in this encode alike."""
        tokenizer = self.prompter.tokenizer
        return (
            type(self.adapter),
            tokenizer.name_or_path,
            str(tokenizer.init_kwargs),
            self.prompting,
            self.prompter.source,
        )

    @property
    def is_tied(self) -> bool:
        return self.head_module.weight is self.model.get_input_embeddings().weight

    def lens(self) -> Lens:
        return Lens.build(self.final_norm_module, self.head_module, self.logit_scale, self.logit_cap)

    def lens_for(self, row: Encoded) -> Lens:
        return self.lens()

    @cached_property
    def _large_linears(self) -> list[nn.Linear]:
        return large_linears(self.model)

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for block in self.places for matrix in block.matrices]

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
    def context(self) -> int:
        return int(getattr(self.config, "max_position_embeddings", None) or 10**9)

    def can_share(self, length: int, rows: Sequence[Encoded] = ()) -> bool:
        return self.shares_prefixes and self.prompts_are_causal and length <= exact_length(self.config)

    def passes(self, rows: Sequence[Encoded], more_tokens: int = 0) -> list[list[int]]:
        """The rows' indices, grouped for passes without gradients, in which each may grow by that many tokens."""
        plain, longest = plan_passes(rows), max((row.length for row in rows), default=0)
        if any(row.media for row in rows) or not self.can_share(longest + more_tokens + 1, rows):
            return plain
        return min(plain, plan_shared_passes(rows), key=len)

    def _from_model(self, field: str) -> Any:
        path = getattr(self, field)
        return None if path is None else find_module(self.model, path, field, "the model")
