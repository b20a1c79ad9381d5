"""`tiny-model`: small checkpoints of each model family."""
