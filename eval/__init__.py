"""Metrics by modality. Importing one registers it."""

from . import places, speech, text, vqa

__all__ = ["places", "speech", "text", "vqa"]
