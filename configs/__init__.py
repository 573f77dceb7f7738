"""Ready experiments in YAML, and the demo's data."""
