"""The adapter of a model that takes media in place of some tokens, with a part for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from transformers.utils.hub import cached_file

from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Prediction
from parsp_mm.model.adapter import Adapter

Features = dict[str, Tensor]
"""`embeddings` [placeholders, width], and whatever else the decoder is given for them."""
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def _has_file(model: str, name: str) -> bool:
    return cached_file(model, name, _raise_exceptions_for_missing_entries=False) is not None


class Part(ABC):
    """How one kind of medium reaches a model."""

    kind: ClassVar[str]
    """The field of `Example` that holds it."""
    fields: ClassVar[tuple[str, ...]] = ()
    """Of the adapter, on which a file's shape and arguments depend."""

    def __init__(self, adapter: Any) -> None:
        self.adapter = adapter

    @property
    def marker(self) -> str:
        return str(getattr(self.adapter.processor, f"{self.kind}_token"))

    @property
    def placeholder(self) -> int:
        return int(self.adapter.processor.tokenizer.convert_tokens_to_ids(self.marker))

    @property
    def spelled(self) -> str:
        """What the processor writes for the marker, with one placeholder, if that merges with the text around it."""
        return self.marker

    @abstractmethod
    def shape(self, path: str | Path) -> Hashable:
        """All that decides how many tokens a file takes."""

    @abstractmethod
    def arguments(self, path: str | Path) -> dict[str, Any]:
        """The file's content, as the processor takes it."""

    @abstractmethod
    def probes(self) -> list[Example]:
        """Rows for the check."""

    def made_up(self, seed: int) -> Example | None:
        """A request about a made-up file, for the default anchor and the drift. A seed always gives the same one."""
        return None

    def count(self, path: str | Path) -> int | None:
        """Of a file's placeholders. None: the processor is asked."""
        return None

    def placeholders_in(self, inputs: Mapping[str, Any]) -> Tensor:
        found: Tensor = (inputs["input_ids"][0] == self.placeholder).nonzero().flatten()
        return found

    def focus(self, example: Example, placeholders: int) -> tuple[float, ...]:
        """For each placeholder, how much of it lies in the place that the answer names."""
        return ()

    def worded(self, example: Example) -> Example:
        return example

    def read(self, example: Example, prediction: Prediction) -> Prediction:
        return prediction


class MediaAdapter(Adapter):
    auto_class = "AutoModelForMultimodalLM"
    parts: ClassVar[tuple[type[Part], ...]] = ()
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    """Options that a config's `processor` can override."""
    is_text_first: ClassVar[bool] = False
    """True: the family is mostly taught text. It runs with a tokenizer alone."""
    media_are_causal: bool = True
    """False: a medium's tokens attend to later ones too, so rows with media run on plain batches."""
    serves_media: ClassVar[bool] = True
    """False: `apply_chat_template` and `generate` take only its text, so an export is verified on that."""
    decoder_knows_media: ClassVar[bool] = True
    """False: only a projector was ever trained on media, so tasks with media train the decoder's lowest layers."""

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        if cls.is_text_first and not any(_has_file(name, file) for file in PROCESSOR_FILES):
            return super().load_processor(name, options)
        # A copy, since processors write into the dicts that they are given.
        options = deepcopy({**cls.processor_defaults, **options})
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False, **options)

    def for_processor(self, rendered: str) -> str:
        """A prompt without what the processor adds by itself."""
        return rendered

    def features_from(self, given: Mapping[str, Any], at: Tensor) -> Features:
        """What to keep of the decoder's arguments for one row, whose placeholders are at these positions."""
        features = {"embeddings": given["inputs_embeds"][0, at]}
        positions = given.get("position_ids")
        if positions is not None and positions.dim() == 3:
            # Time, height and width. They also decide where the text after them goes on.
            axes = positions[-3:, 0].cpu().long()
            features["positions"] = (axes - torch.arange(axes.shape[1]))[:, [*range(at[0], at[-1] + 1), -1]]
        return features

    def decoder_arguments(self, features: Features, is_medium: Tensor) -> dict[str, Any]:
        """Further arguments for a batch, whose features are in the order of the true entries of `is_medium`."""
        return {}

    def model_arguments(self, is_medium: Tensor) -> dict[str, Any]:
        """The same, but for the whole model."""
        return {}

    def embeddings_from(self, features: Features) -> Tensor:
        return features["embeddings"]

    def features_without_decoder(self, inputs: Mapping[str, Any], at: Tensor) -> Features | None:
        """For features from before a projector that trains, which `embeddings_from` then applies."""
        return None
