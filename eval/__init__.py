"""Metrics by modality. Importing one registers it."""

from . import (
    captions,
    facts,
    final_answer,
    generation,
    json_fields,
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
    "facts",
    "final_answer",
    "generation",
    "json_fields",
    "places",
    "short_answers",
    "speech",
    "text",
    "tool_calls",
    "visual_benchmarks",
    "vqa",
]
