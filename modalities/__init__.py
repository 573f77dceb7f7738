"""Files and data sets in, Examples out. Importing a reader registers it."""

from . import own_rows, text_benchmarks

__all__ = ["own_rows", "text_benchmarks"]
