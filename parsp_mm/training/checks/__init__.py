"""Prove an adapter by running it."""
