"""Metrics by modality. Importing one registers it."""

from . import text

__all__ = ["text"]
