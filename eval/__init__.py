"""Metrics by modality. Importing one registers it."""

from . import (
    captions,
    final_answer,
    generation,
    places,
    short_answers,
    speech,
    text,
    tool_calls,
    visual_benchmarks,
    vqa,
)

__all__ = [
    "captions",
    "final_answer",
    "generation",
    "places",
    "short_answers",
    "speech",
    "text",
    "tool_calls",
    "visual_benchmarks",
    "vqa",
]
