"""The worker and model runner, built on vLLM's V2 ones."""
