"""Files and data sets in, Examples out. Importing a reader registers it."""

from . import (
    affordance,
    drawn,
    grounding,
    image_arrays,
    knowledge,
    label_folders,
    long_streams,
    media_folders,
    objects,
    own_rows,
    speech,
    synthesised,
    text_benchmarks,
    visual_instructions,
    vqa,
)

__all__ = [
    "affordance",
    "drawn",
    "grounding",
    "image_arrays",
    "knowledge",
    "label_folders",
    "long_streams",
    "media_folders",
    "objects",
    "own_rows",
    "speech",
    "synthesised",
    "text_benchmarks",
    "visual_instructions",
    "vqa",
]
