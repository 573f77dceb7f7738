"""Adapters for models that take an image or a sound in place of some tokens.

A medium's features are whatever the model's own forward pass hands to its decoder, so nothing here knows an encoder.
They are cached on disk, and put back in at the decoder.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded, Medium
from parsp_mm.backbone.prompts import MediaPrompter, Prompter
from parsp_mm.console import notice, progress
from parsp_mm.data import Example
from parsp_mm.errors import ParspError, first_line, naming, require
from parsp_mm.hashing import digest, fingerprint
from parsp_mm.media.cache import cached_features, content_key, has_features

# Raise it when a file would be decoded to other values, or an entry is laid out differently.
FEATURES_VERSION = 1
FOR_DECODER = "for_decoder"

Features = dict[str, Tensor]
"""`embeddings` [placeholders, width], and whatever else the decoder is given for them."""


class _Reached(Exception):
    """Ends a forward pass at the decoder."""


class MediaAdapter(Adapter, ABC):
    auto_class = "AutoModelForMultimodalLM"
    medium: ClassVar[str]
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    """Options that a config's `processor` can override."""

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=False, **{**cls.processor_defaults, **options}
        )

    @abstractmethod
    def load(self, path: str | Path) -> Any:
        """The file's content, as the processor takes it."""

    @abstractmethod
    def shape(self, path: str | Path) -> Hashable:
        """All that decides how many tokens a file takes."""

    @abstractmethod
    def process(self, text: str, content: Any) -> Mapping[str, Any]:
        """The model's own inputs for one row."""

    def features_from(self, given: Mapping[str, Any], at: Tensor) -> Features:
        """What to keep of the decoder's arguments for one row, whose placeholders are at these positions."""
        features = {"embeddings": given["inputs_embeds"][0, at]}
        positions = given.get("position_ids")
        if positions is not None and positions.dim() == 3:
            # Time, height and width. They also decide where the text after them goes on.
            axes = positions[-3:, 0].cpu().long()
            features["positions"] = (axes - torch.arange(axes.shape[1]))[:, [*at.tolist(), -1]]
        return features

    def decoder_arguments(self, features: Features, is_medium: Tensor) -> dict[str, Any]:
        """Further arguments for a batch, whose features are in the order of the true entries of `is_medium`."""
        return {}

    def embeddings_from(self, features: Features) -> Tensor:
        return features["embeddings"]

    # Rows in.

    def encode(self, example: Example, max_text_tokens: int | None = None, cut: str = "middle") -> Encoded:
        path = getattr(example, self.medium)
        if path is None or (example.image and example.audio):
            return super().encode(example, max_text_tokens, cut)
        with naming(example.origin):
            medium = Medium(str(path), content_key(path))
            expansion = [medium.symbol if token == self.placeholder else token for token in self.expansion(path)]
            require(
                len(expansion) < self.prompter.limit,
                f"{path} takes {len(expansion)} tokens, and a row may have {self.prompter.limit}. "
                "Raise max_tokens, or have the processor make it smaller.",
            )

        def expand(prompt: tuple[int, ...]) -> tuple[int, ...]:
            at = prompt.index(self.placeholder)
            return (*prompt[:at], *expansion, *prompt[at + 1 :])

        return replace(self.prompter.encode(self.worded(example), max_text_tokens, cut, expand), medium=medium)

    def worded(self, example: Example) -> Example:
        if (mark := self._placeholder_text) in example.prompt + example.instruction:
            # Many data sets mark the medium's place themselves.
            prompt, instruction = (text.replace(mark, "").strip() for text in (example.prompt, example.instruction))
            example = replace(example, prompt=prompt, instruction=instruction)
        return super().worded(example)

    def prepare(self, rows: Sequence[Encoded]) -> None:
        media = {row.medium.key: row.medium for row in rows if row.medium and row.medium.key not in self._prepared}
        own = ranks.share(list(media.values()))
        missing = [medium for medium in own if not has_features(self._key(medium))]
        if own:
            notice(f"  {self.medium} files: {len(own) - len(missing)} cached, {len(missing)} to encode")
        for medium in progress(missing, "encoding"):
            self.features(medium)
        self._prepared.update(media)

    def features(self, medium: Medium) -> Features:
        return cached_features(
            self._key(medium), lambda: self.run_encoder(self._on_device(self._alone(medium.path)[1]))
        )

    def embed(self, inputs: dict[str, Any], rows: Sequence[Encoded], places: Sequence[Tensor]) -> dict[str, Any]:
        inputs = dict(inputs)
        ids = inputs.pop("input_ids")
        # Always given: left to itself, a model may use offsets that an earlier call left on it.
        depths = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        inputs |= {"inputs_embeds": self.model.get_input_embeddings()(ids.clamp(min=0)), "position_ids": depths}
        found = {medium.key: self.features(medium) for medium in {row.medium for row in rows} if medium}
        if any("positions" in features for features in found.values()):
            offsets = torch.zeros(3, ids.numel(), dtype=torch.long)
            for row, at in zip(rows, places, strict=True):
                if row.medium:
                    offsets[:, at[at >= 0]] = _offsets(row, found[row.medium.key]["positions"], len(at))[:, at >= 0]
            inputs["position_ids"] = depths + offsets.view(3, *ids.shape).to(ids.device)
        # Rows that share a medium may share its places too; those of an earlier pass are negative.
        starts = {int(at[row.placeholders[0]]): row.medium for row, at in zip(rows, places, strict=True) if row.medium}
        if parts := [found[starts[start].key] for start in sorted(starts) if start >= 0]:
            joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0] if name != "positions"}
            joined = {name: tensor.to(ids.device) for name, tensor in joined.items()}
            embeddings = inputs["inputs_embeds"]
            media = self.embeddings_from(joined).to(embeddings.dtype)
            inputs["inputs_embeds"] = embeddings.masked_scatter((ids < 0)[..., None], media)
            inputs[FOR_DECODER] = self.decoder_arguments(joined, ids < 0)
        return inputs

    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        inputs = dict(inputs)
        further = inputs.pop(FOR_DECODER, {})
        with self.decoder_module.register_forward_pre_hook(
            lambda _, args, named: (args, named | further), with_kwargs=True
        ):
            return super().logits(inputs, positions)

    def own_inputs(self, example: Example) -> dict[str, Any]:
        """What the processor makes of a row's prompt, with no cache in between."""
        return self._on_device(self.process(self.render(example), self.load(getattr(example, self.medium))))

    # Derived from the above.

    @cached_property
    def prompter(self) -> Prompter:
        require(
            hasattr(self.processor, "tokenizer") and bool(self.processor.chat_template),
            f"the {type(self).__name__} adapter needs the model's processor and its chat template, not a tokenizer",
        )
        stops = self.model.generation_config.eos_token_id
        return MediaPrompter(self.processor, stops, self._system, self._limit, self.answer_opening)

    @property
    def encoding_key(self) -> tuple[object, ...]:
        return *super().encoding_key, self._preprocessing

    @cached_property
    def placeholder(self) -> int:
        return int(self.prompter.tokenizer.convert_tokens_to_ids(self._placeholder_text))

    @property
    def _placeholder_text(self) -> str:
        return str(getattr(self.processor, f"{self.medium}_token"))

    @cached_property
    def _preprocessing(self) -> str:
        return digest(self.processor.to_dict())

    @cached_property
    def _encoder_key(self) -> str:
        apart = ("text_config", "transformers_version", "architectures", "_name_or_path", "dtype", "use_cache")
        config = {key: value for key, value in self.model.config.to_dict().items() if key not in apart}
        for inner in config.values():
            for key in apart if isinstance(inner, dict) else ():
                inner.pop(key, None)
        encoders = nn.ModuleList(self.model.get_submodule(path) for path in self.frozen_encoders)
        return digest(
            FEATURES_VERSION, fingerprint(encoders), config, self._preprocessing, type(self).features_from.__qualname__
        )

    @cached_property
    def _prepared(self) -> set[str]:
        return set()

    @cached_property
    def _expansions(self) -> dict[Hashable, list[int]]:
        return {}

    def _key(self, medium: Medium) -> str:
        return digest(medium.key, self._encoder_key)

    def _alone(self, path: str | Path) -> tuple[str, Mapping[str, Any]]:
        """A prompt of only this medium, and the processor's output for it."""
        text = self.prompter.render(Example("", **{self.medium: path}))  # type: ignore[arg-type]
        require(self._placeholder_text in text, f"the model's chat template has no place for an {self.medium}")
        try:
            return text, self.process(text, self.load(path))
        except (ValueError, RuntimeError) as error:
            raise ParspError(f"the model's processor refuses {path}: {first_line(error)}") from error

    def expansion(self, path: str | Path) -> list[int]:
        """The tokens that the processor puts in the place of one placeholder."""
        if (shape := self.shape(path)) not in self._expansions:
            text, inputs = self._alone(path)
            short, full = self.prompter.tokens(text), inputs["input_ids"][0].tolist()
            at = short.index(self.placeholder)
            self._expansions[shape] = full[at : len(full) - (len(short) - at - 1)]
        return self._expansions[shape]

    @torch.no_grad()
    def run_encoder(self, inputs: dict[str, Any]) -> Features:
        given: dict[str, Any] = {}

        def stop(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
            given.update(named)
            raise _Reached

        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            with (
                self.decoder_module.register_forward_pre_hook(stop, with_kwargs=True),
                torch.autocast(self.device.type, enabled=False),
                suppress(_Reached),
            ):
                self.model(**inputs, use_cache=False)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return self.features_from(given, self.placeholders_in(inputs))

    def placeholders_in(self, inputs: Mapping[str, Any]) -> Tensor:
        found: Tensor = (inputs["input_ids"][0] == self.placeholder).nonzero().flatten()
        return found

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self.device, self.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }


def _offsets(row: Encoded, positions: Tensor, length: int) -> Tensor:
    """[3, length]: how far each token's rotary position lies from its place in the row."""
    offsets = torch.zeros(3, length, dtype=torch.long)
    offsets[:, row.placeholders] = positions[:, :-1]
    offsets[:, row.placeholders[-1] + 1 :] = positions[:, -1:]
    return offsets
