"""Configs, streams and grids."""
