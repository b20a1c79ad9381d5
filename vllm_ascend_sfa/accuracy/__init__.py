"""A small checkpoint, and the comparison of an engine that serves it with transformers."""
