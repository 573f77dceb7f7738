"""The objectives of rows that are to be recalled, and not generalised from. Importing one registers it."""

from . import facts, faq, study

__all__ = ["facts", "faq", "study"]
