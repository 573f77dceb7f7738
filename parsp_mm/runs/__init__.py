"""Configs, run folders, and what works on them."""
