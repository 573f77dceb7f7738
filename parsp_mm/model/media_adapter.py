"""The adapter of a model that takes media in place of some tokens, with a part for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Prediction
from parsp_mm.model.adapter import Adapter

Features = dict[str, Tensor]
"""`embeddings` [placeholders, width], and whatever else the decoder is given for them."""


class Part(ABC):
    """How one kind of medium reaches a model."""

    kind: ClassVar[str]
    """The field of `Example` that holds it."""

    def __init__(self, adapter: Any) -> None:
        self.adapter = adapter

    @property
    def marker(self) -> str:
        return str(getattr(self.adapter.processor, f"{self.kind}_token"))

    @property
    def placeholder(self) -> int:
        return int(self.adapter.processor.tokenizer.convert_tokens_to_ids(self.marker))

    @abstractmethod
    def shape(self, path: str | Path) -> Hashable:
        """All that decides how many tokens a file takes."""

    @abstractmethod
    def arguments(self, path: str | Path) -> dict[str, Any]:
        """The file's content, as the processor takes it."""

    @abstractmethod
    def probes(self) -> list[Example]:
        """Rows for the check."""

    def count(self, path: str | Path) -> int | None:
        """Of a file's placeholders. None: the processor is asked."""
        return None

    def placeholders_in(self, inputs: Mapping[str, Any]) -> Tensor:
        found: Tensor = (inputs["input_ids"][0] == self.placeholder).nonzero().flatten()
        return found

    def worded(self, example: Example) -> Example:
        return example

    def read(self, example: Example, prediction: Prediction) -> Prediction:
        return prediction


class MediaAdapter(Adapter):
    auto_class = "AutoModelForMultimodalLM"
    parts: ClassVar[tuple[type[Part], ...]] = ()
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    """Options that a config's `processor` can override."""

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        return transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=False, **{**cls.processor_defaults, **options}
        )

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

    def features_without_decoder(self, inputs: Mapping[str, Any], at: Tensor) -> Features | None:
        """For features from before a projector that trains, which `embeddings_from` then applies."""
        return None
