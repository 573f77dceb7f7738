"""The adapter of a vision-language model, which alone converts between pixels and the model's own coordinates."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parsp_mm.backbone.media_adapter import MediaAdapter
from parsp_mm.data import Example
from parsp_mm.media.boxes import DEFAULT_BOX, DEFAULT_POINT, Convention, Size
from parsp_mm.media.images import image_file, image_size, load_image
from parsp_mm.metric import Prediction


class VisionAdapter(MediaAdapter):
    medium = "image"
    auto_class = "AutoModelForImageTextToText"

    grounding: Convention = DEFAULT_BOX
    affordance: Convention = DEFAULT_POINT

    def seen_size(self, size: Size) -> Size:
        """The image's size after the processor, for a convention in `resized` pixels."""
        return size

    def load(self, path: str | Path) -> Any:
        return load_image(path)

    def shape(self, path: str | Path) -> Hashable:
        return image_size(path)

    def process(self, text: str, content: Any) -> Mapping[str, Any]:
        special = self.prompter.adds_special_tokens(text)
        inputs: Mapping[str, Any] = self.processor(
            text=[text], images=[content], add_special_tokens=special, return_tensors="pt"
        )
        return inputs

    def worded(self, example: Example) -> Example:
        convention = self._convention(example)
        if convention is None or example.image is None:
            return super().worded(example)
        size = image_size(example.image)
        point = example.point and (*example.point, *example.point)
        place = (point or example.box) if convention.is_point else (example.box or point)
        answer = convention.write(place, example.prompt, size, self.seen_size(size)) if place else ""
        return super().worded(replace(example, prompt=convention.ask(example.prompt), answer=answer, request=""))

    def read(self, example: Example, text: str) -> Prediction:
        prediction = super().read(example, text)
        convention = self._convention(example)
        if convention is None or example.image is None:
            return prediction
        size = image_size(example.image)
        return replace(prediction, box=convention.read(text, size, self.seen_size(size)))

    def media_probes(self) -> list[Example]:
        from PIL import Image

        generator = np.random.default_rng(0)
        wide, tall = (
            image_file(Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size))
            for size in ((150, 90), (70, 130))
        )
        return [
            Example("What is this?", "Some colours.", image=wide),
            Example("Is it red?", "In part.", image=wide),
            Example("the top", image=tall, box=(5, 10, 60, 50), request="box"),
        ]

    def _convention(self, example: Example) -> Convention | None:
        return {"box": self.grounding, "affordance": self.affordance}.get(example.request)
