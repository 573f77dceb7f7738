"""Ratios between contenders that take turns in one run."""
