"""Images and sounds: read lazily, checked early, and encoded once."""
