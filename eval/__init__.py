"""Metrics by modality. Importing one registers it."""

from . import final_answer, generation, places, short_answers, speech, text, tool_calls, vqa

__all__ = ["final_answer", "generation", "places", "short_answers", "speech", "text", "tool_calls", "vqa"]
