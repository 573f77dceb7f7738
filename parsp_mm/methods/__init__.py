"""The contract of a method, PaRSP, and its baselines."""
