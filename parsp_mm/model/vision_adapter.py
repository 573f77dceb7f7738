"""The adapter of a vision-language model, which alone converts between pixels and the model's own coordinates."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from parsp_mm.data.examples import Example
from parsp_mm.data.media.boxes import DEFAULT_BOX, DEFAULT_POINT, Convention, Size
from parsp_mm.data.media.cache import content_key
from parsp_mm.data.media.coverage import covered
from parsp_mm.data.media.images import image_file, image_size, load_image
from parsp_mm.data.media.made_up import collage
from parsp_mm.data.media.videos import load_video
from parsp_mm.data.metric import Prediction
from parsp_mm.model.media_adapter import MediaAdapter, Part

IMAGE_MARK = "<image>"
REQUESTS = (
    *("What does this picture show?", "Which colours can you see?", "How many things are there?", "Write a caption."),
    *("Describe the image.", "What is this?", "What is in the middle?", "Is it bright or dark?"),
    *("What is the largest object?", "Where was this taken?", "Is there a person in it?", "What is on the left?"),
    *("Which shape is this?", "What colour is the background?", "Is there any text?", "What kind of image is this?"),
    *("Name the main object.", "What could it be used for?", "Explain what is happening.", "Which animal is this?"),
)


class Pictures(Part):
    kind = "image"

    def shape(self, path: str | Path) -> Hashable:
        return image_size(path)

    def arguments(self, path: str | Path) -> dict[str, Any]:
        return {"images": [load_image(path)]}

    def worded(self, example: Example) -> Example:
        convention = self._convention(example)
        if convention is None or example.image is None:
            return example
        size = image_size(example.image)
        point = example.point and (*example.point, *example.point)
        place = (point or example.box) if convention.is_point else (example.box or point)
        answer = convention.write(place, example.prompt, size, self.adapter.seen_size(size)) if place else ""
        if IMAGE_MARK in convention.prompt:
            # The convention says where the picture goes, whatever the row does.
            prompt, instruction = map(self._unmarked, (example.prompt, example.instruction))
            example = replace(example, prompt=prompt, instruction=instruction)
        return replace(example, prompt=convention.ask(example.prompt), answer=answer, request="")

    def read(self, example: Example, prediction: Prediction) -> Prediction:
        convention = self._convention(example)
        if convention is None or example.image is None:
            return prediction
        size = image_size(example.image)
        return replace(prediction, box=convention.read(prediction.text, size, self.adapter.seen_size(size)))

    def focus(self, example: Example, placeholders: int) -> tuple[float, ...]:
        if not example.box:
            return ()
        size = image_size(example.files[0][1])
        if not (grid := self.adapter.grid(placeholders) or self.adapter.grid_by_size(size)):
            return ()
        cells = covered(example.box, size, grid).flatten()
        return tuple(cells.tolist()) if cells.any() else ()

    def probes(self) -> list[Example]:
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

    def made_up(self, seed: int) -> Example:
        return Example(REQUESTS[seed % len(REQUESTS)], image=collage(seed))

    def _unmarked(self, text: str) -> str:
        return text.replace(IMAGE_MARK, "").replace(self.marker, "").strip()

    def _convention(self, example: Example) -> Convention | None:
        return {"box": self.adapter.grounding, "affordance": self.adapter.affordance}.get(example.request)


class Videos(Part):
    kind = "video"

    def shape(self, path: str | Path) -> Hashable:
        return content_key(path)

    def arguments(self, path: str | Path) -> dict[str, Any]:
        frames, about = load_video(path)
        return {"videos": [frames], "video_metadata": [about], "do_sample_frames": False}

    def probes(self) -> list[Example]:
        return []


class VisionAdapter(MediaAdapter):
    """For a model that takes pictures."""

    parts: ClassVar[tuple[type[Part], ...]] = (Pictures,)
    auto_class = "AutoModelForImageTextToText"

    grounding: Convention = DEFAULT_BOX
    affordance: Convention = DEFAULT_POINT

    def seen_size(self, size: Size) -> Size:
        """The image's size after the processor, for a convention in `resized` pixels."""
        return size

    def grid(self, placeholders: int) -> Size | None:
        """The columns and rows in which a picture's tokens cover all of it. With them, training shows where to look."""
        return None

    def grid_by_size(self, size: Size) -> Size | None:
        """The same, where they follow the picture's own size."""
        return None

    @property
    def has_grid(self) -> bool:
        kind = type(self)
        return (kind.grid, kind.grid_by_size) != (VisionAdapter.grid, VisionAdapter.grid_by_size)
