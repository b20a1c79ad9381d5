"""Operator contracts and their implementations. Nothing here imports vLLM."""
