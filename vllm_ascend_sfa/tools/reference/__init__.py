"""What transformers computes for a checkpoint, at an engine's precision."""
