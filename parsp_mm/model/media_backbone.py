"""The backbone of a model that takes media in place of some tokens.

A medium's features are whatever the model's own forward pass hands to its decoder, so nothing here knows an encoder.
They are cached on disk, and put back in at the decoder.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.console import notice, progress
from parsp_mm.data.conversations import MEDIA, heading
from parsp_mm.data.examples import Example
from parsp_mm.data.media.cache import cached_features, content_key, has_features
from parsp_mm.data.metric import Prediction
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.hashing import code_digest, digest
from parsp_mm.model.backbone import BOOKKEEPING, Backbone
from parsp_mm.model.batches import ROWS_PER_PASS, Encoded, Medium, Span
from parsp_mm.model.fingerprints import fingerprint
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.media_adapter import Features, Part
from parsp_mm.model.prompts import MediaPrompter, Prompter
from parsp_mm.model.tracing import Reached

# Raise it when a file would be decoded to other values, or an entry is laid out differently.
FEATURES_VERSION = 1
FOR_DECODER = "for_decoder"


class MediaBackbone(Backbone):
    @cached_property
    def media(self) -> dict[str, Part]:
        has_processor = hasattr(self.processor, "tokenizer") and self._template
        return {part.kind: part(self.adapter) for part in self.parts if has_processor or not self.is_text_first}

    def can_share(self, length: int, rows: Sequence[Encoded] = ()) -> bool:
        return super().can_share(length) and (self.media_are_causal or not any(row.media for row in rows))

    def with_media(self, example: Example, row: Encoded) -> Encoded:
        tokens, trained, spans, start = list(row.tokens), list(row.trained), [], 0
        for kind, path in example.files:
            medium, placeholder = Medium(kind, str(path), content_key(path)), self.media[kind].placeholder
            require(placeholder in tokens[start:], f"the model's chat template has no place for the {kind}")
            before, expansion = self._expansion(medium)
            end = tokens.index(placeholder, start) + 1
            at = end - 1 - before
            tokens[at:end], trained[at:end], start = expansion, [0] * len(expansion), at + len(expansion)
            spans.append(Span(medium, tuple(place for place in range(at, start) if tokens[place] < 0), at))
        row = replace(row, tokens=tuple(tokens), trained=tuple(trained), media=tuple(spans))
        if example.box and spans and (first := spans[0]).places[-1] < len(row.prompt):
            return replace(row, focus=self.media[first.medium.kind].focus(example, len(first.places)))
        return row

    def worded(self, example: Example) -> Example:
        for part in self.media.values():
            with self._declared("grounding", "affordance", "seen_size"):
                example = part.worded(example)
            if getattr(example, part.kind, None):
                # Many data sets mark the medium's place themselves.
                example = _with_marked_place(example, part)
        return super().worded(example)

    def read(self, example: Example, text: str) -> Prediction:
        prediction = super().read(example, text)
        for part in self.media.values():
            prediction = part.read(example, prediction)
        return prediction

    def media_probes(self) -> list[Example]:
        """Of the first kind, and of each other that the chat template has a place for."""
        return [
            example
            for at, part in enumerate(self.media.values())
            for example in part.probes()
            if at == 0 or part.marker in self.render(example)
        ]

    def made_up_requests(self, seeds: range) -> dict[str, list[Example]]:
        return {kind: list(filter(None, map(part.made_up, seeds))) for kind, part in self.media.items()}

    def prepare(self, rows: Sequence[Encoded]) -> None:
        if self.encoder_blocks:
            return
        media = {
            span.medium.key: span.medium for row in rows for span in row.media if span.medium.key not in self._prepared
        }
        own = ranks.share(list(media.values()))
        missing = [medium for medium in own if not has_features(self._key(medium))]
        if own:
            notice(f"  {own[0].kind} files: {len(own) - len(missing)} cached, {len(missing)} to encode")
        for medium in progress(missing, "encoding"):
            self.features(medium)
        self._prepared.update(media)

    @cached_property
    def features(self) -> Callable[[Medium], Features]:
        """Those of one pass stay in memory, since decoding asks for them at every token."""
        encode = torch.no_grad()(self._run_encoder)
        return lru_cache(ROWS_PER_PASS)(
            lambda one: one.features or cached_features(self._key(one), lambda: encode(one))
        )

    def _features_of(self, spans: Sequence[tuple[Span, Tensor]]) -> dict[Medium, Features]:
        """Encoders that learn are never cached. Of a medium that an earlier pass took in, only positions are needed."""
        if not self.encoder_blocks:
            return {medium: self.features(medium) for medium in {span.medium for span, _ in spans}}
        new = dict.fromkeys(span.medium for span, at in spans if at[span.places[0]] >= 0)
        found = {medium: self._run_encoder(medium) for medium in new}
        for medium, features in found.items():
            self._positions[medium] = {name: one for name, one in features.items() if name == "positions"}
        return {span.medium: self._positions[span.medium] for span, _ in spans} | found

    def processor_fingerprint(self) -> dict[str, list[float]]:
        """The size, mean and deviation of the values that it gives the model."""
        found = {}
        for kind, example in {example.files[0][0]: example for example in self.media_probes()}.items():
            values = [one for one in self.own_inputs(example).values() if isinstance(one, Tensor)]
            largest = max(values, key=Tensor.numel).float()
            found[kind] = [float(largest.numel()), float(largest.mean()), float(largest.std())]
        return found

    def embed(self, inputs: dict[str, Any], rows: Sequence[Encoded], places: Sequence[Tensor]) -> dict[str, Any]:
        inputs = dict(inputs)
        ids = inputs.pop("input_ids")
        # Always given: left to itself, a model may use offsets that an earlier call left on it.
        depths = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        inputs |= {"inputs_embeds": self.model.get_input_embeddings()(ids.clamp(min=0)), "position_ids": depths}
        spans = [(span, at) for row, at in zip(rows, places, strict=True) for span in row.media]
        found = self._features_of(spans)
        if not self.prompts_are_causal:
            asked = torch.tensor([len(row.prompt) - row.answered for row in rows])
            inputs["token_type_ids"] = (torch.arange(ids.shape[1]) >= asked[:, None]).long().to(ids.device)
        if any("positions" in features for features in found.values()):
            offsets = torch.zeros(3, ids.numel(), dtype=torch.long)
            for row, at in zip(rows, places, strict=True):
                offsets[:, at[at >= 0]] = _offsets(row, found, len(at))[:, at >= 0]
            inputs["position_ids"] = depths + offsets.view(3, *ids.shape).to(ids.device)
        # Rows that share a medium may share its places too; those of an earlier pass are negative.
        starts = {int(at[span.places[0]]): span.medium for span, at in spans}
        if parts := [found[starts[start]] for start in sorted(starts) if start >= 0]:
            joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0] if name != "positions"}
            inputs |= self._with_features(inputs["inputs_embeds"], joined, ids < 0)
        return inputs

    def _with_features(self, embeddings: Tensor, features: Features, is_medium: Tensor) -> dict[str, Any]:
        # The embeddings need not be on the head's device.
        features = {name: tensor.to(embeddings.device) for name, tensor in features.items()}
        is_medium = is_medium.to(embeddings.device)
        with self._declared("features_from", "embeddings_from"):
            media = self.embeddings_from(features).to(embeddings)
            if media.shape[1:] != embeddings.shape[2:]:
                raise ValueError(f"the embeddings are {list(media.shape)}, not [placeholders, {embeddings.shape[2]}]")
            given = {"inputs_embeds": embeddings.masked_scatter(is_medium[..., None], media)}
        with self._declared("decoder_arguments", "model_arguments"):
            return {
                **given,
                **self.model_arguments(is_medium),
                FOR_DECODER: {**self.decoder_arguments(features, is_medium)},
            }

    @contextmanager
    def _declared(self, *fields: str) -> Iterator[None]:
        """A fault inside is the adapter's."""
        try:
            yield
        except (ParspError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            names = " or ".join(f"`{field}`" for field in fields)
            raise AdapterError(names, f"{type(error).__name__}: {first_line(error)}", self.model) from error

    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        inputs = dict(inputs)
        further = inputs.pop(FOR_DECODER, {})
        with self.decoder_module.register_forward_pre_hook(
            lambda _, args, named: (args, named | further), with_kwargs=True
        ):
            return super().logits(inputs, positions)

    def own_inputs(self, example: Example) -> dict[str, Any]:
        """What the processor makes of a row's prompt, with no cache in between."""
        return self._on_device(self._process(self.render(example), example.files))

    # Derived from the above.

    @cached_property
    def prompter(self) -> Prompter:
        if not self.media:
            return super().prompter
        require(
            hasattr(self.processor, "tokenizer") and self._template,
            f"{type(self.adapter).__name__} needs the model's processor and its chat template, not a tokenizer",
        )
        stops = self.model.generation_config.eos_token_id
        prompter = MediaPrompter(self.processor, stops, self.prompting, self.context, self.answer_opening)
        with self._declared("parts"):
            prompter.spellings = {part.marker: part.spelled for part in self.media.values()}
        return prompter

    @property
    def _template(self) -> bool:
        return bool(self.prompting.chat_template or self.processor.chat_template)

    @property
    def encoding_key(self) -> tuple[object, ...]:
        return *super().encoding_key, self._preprocessing

    @cached_property
    def _preprocessing(self) -> str:
        if not self.media:
            return digest(None)
        # With the same settings, PIL and torchvision resize differently.
        classes = sorted(type(part).__name__ for part in vars(self.processor).values() if hasattr(part, "to_dict"))
        return digest(self.processor.to_dict(), classes)

    @cached_property
    def _encoder_key(self) -> str:
        apart = ("text_config", *BOOKKEEPING)
        config = {key: value for key, value in self.model.config.to_dict().items() if key not in apart}
        for inner in config.values():
            for key in apart if isinstance(inner, dict) else ():
                inner.pop(key, None)
        encoders = nn.ModuleList(self.model.get_submodule(path) for path in self.frozen_encoders)
        code = list(map(code_digest, (type(self.adapter), *self.parts)))
        return digest(FEATURES_VERSION, fingerprint(encoders), config, self._preprocessing, code)

    @cached_property
    def _prepared(self) -> set[str]:
        return set()

    @cached_property
    def _positions(self) -> dict[Medium, Features]:
        return {}

    @cached_property
    def _expansions(self) -> dict[Hashable, tuple[int, list[int]]]:
        return {}

    def _key(self, medium: Medium) -> str:
        return digest(medium.kind, medium.key, self._encoder_key)

    def _process(self, text: str, files: Sequence[tuple[str, str | Path]]) -> dict[str, Any]:
        special = self.prompter.adds_special_tokens(text)
        content: dict[str, Any] = {}
        for kind, path in files:
            with self._declared("parts", *self.media[kind].fields):
                arguments = self.media[kind].arguments(path)
            for name, value in arguments.items():
                content[name] = content.get(name, []) + value if isinstance(value, list) else value
        try:
            return dict(
                self.processor(
                    text=[self.for_processor(text)], **content, add_special_tokens=special, return_tensors="pt"
                )
            )
        except (ValueError, RuntimeError) as error:
            raise ParspError(f"the model's processor refuses {files[0][1]}: {first_line(error)}") from error

    def _alone(self, medium: Medium) -> tuple[str, dict[str, Any]]:
        """A prompt of only this medium, and the processor's output for it."""
        turn = {"role": "user", "content": [{"type": medium.kind}]}
        files: dict[str, Any] = {MEDIA[medium.kind]: [medium.path]}
        text = self.prompter.render(Example(messages=[turn], **files))
        require(self.media[medium.kind].marker in text, f"the model's chat template has no place for the {medium.kind}")
        return text, self._process(text, [(medium.kind, medium.path)])

    def _expansion(self, medium: Medium) -> tuple[int, list[int]]:
        """How many tokens before a placeholder the processor replaces with it, and what it puts in their place."""
        part = self.media[medium.kind]
        with self._declared("parts", *part.fields):
            shape = (count := part.count(medium.path)) or (medium.kind, part.shape(medium.path))
        if count:
            self._expansions[shape] = 0, [part.placeholder] * count
        elif shape not in self._expansions:
            text, inputs = self._alone(medium)
            short, full = self.prompter.tokens(text), inputs["input_ids"][0].tolist()
            at = short.index(part.placeholder)
            same = next((place for place in range(at) if short[place] != full[place]), at)
            self._expansions[shape] = at - same, full[same : len(full) - (len(short) - at - 1)]
        before, tokens = self._expansions[shape]
        require(
            len(tokens) < self.prompter.limit,
            f"{medium.path} takes {len(tokens)} tokens, and a row may have {self.prompter.limit}. "
            "Raise max_tokens, or have the processor make it smaller.",
        )
        placeholder = part.placeholder
        return before, [medium.symbol if token == placeholder else token for token in tokens]

    def _run_encoder(self, medium: Medium) -> Features:
        with self.computing():
            return self._encoder_outputs(medium)

    def _encoder_outputs(self, medium: Medium) -> Features:
        inputs = self._on_device(self._alone(medium)[1])
        at = self.media[medium.kind].placeholders_in(inputs)
        with self._declared("features_without_decoder"):
            if features := self.features_without_decoder(inputs, at):
                return dict(features)
        given: dict[str, Any] = {}

        def stop(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
            given.update(named)
            raise Reached

        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            with (
                self.decoder_module.register_forward_pre_hook(stop, with_kwargs=True),
                self.mixing_types() if self.encoder_blocks else torch.autocast(self.device.type, enabled=False),
                suppress(Reached),
            ):
                self.model(**inputs, use_cache=False)
        finally:
            for module, mode in modes.items():
                module.training = mode
        with self._declared("features_from"):
            features = {name: tensor.cpu() for name, tensor in self.features_from(given, at.cpu()).items()}
            for name, tensor in features.items():
                if name != "positions" and len(tensor) != len(at):
                    raise ValueError(f"'{name}' has {len(tensor)} rows for {len(at)} placeholders")
        return features

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self.device, self.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }


def _with_marked_place(example: Example, part: Part) -> Example:
    marks = re.compile(f"{re.escape(part.marker)}|<{part.kind}>")
    text = "\n".join(filter(None, (heading(example.instruction, example.choices), example.prompt)))
    before, *after = marks.split(text)
    if not after:
        return example
    if not before.strip():
        prompt, instruction = (marks.sub("", one).strip() for one in (example.prompt, example.instruction))
        return replace(example, prompt=prompt, instruction=instruction)
    turns = [{"role": "user", "content": [before, {"type": part.kind}, "".join(after)]}]
    turns += [{"role": "assistant", "content": example.answer}] if example.answer else []
    moved: dict[str, Any] = {part.kind: None, MEDIA[part.kind]: [getattr(example, part.kind)]}
    return replace(example, messages=turns, **moved) if len(example.files) == 1 else example


def _offsets(row: Encoded, found: Mapping[Medium, Features], length: int) -> Tensor:
    """[3, length]: how far each token's rotary position lies from its place in the row."""
    offsets = torch.zeros(3, length, dtype=torch.long)
    for span in row.media:
        if (positions := found[span.medium].get("positions")) is not None:
            offsets[:, span.places[0] : span.places[-1] + 1] += positions[:, :-1]
            offsets[:, span.places[-1] + 1 :] += positions[:, -1:]
    return offsets
