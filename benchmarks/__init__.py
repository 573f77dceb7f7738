"""Ratios between contenders that take turns in one run. docs/results.md has the figures."""
