"""Files and data sets in, Examples out. Importing a reader registers it."""

from . import affordance, drawn, grounding, label_folders, own_rows, speech, synthesised, text_benchmarks, vqa

__all__ = [
    "affordance",
    "drawn",
    "grounding",
    "label_folders",
    "own_rows",
    "speech",
    "synthesised",
    "text_benchmarks",
    "vqa",
]
