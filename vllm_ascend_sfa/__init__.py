"""vLLM platform plugin for sparse-attention models on Ascend NPUs."""
