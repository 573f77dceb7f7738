"""The model's side: what an adapter declares, and how rows run through what it describes."""
