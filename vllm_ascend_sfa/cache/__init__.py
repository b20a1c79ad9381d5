"""Cache formats and address arithmetic. Nothing here imports vLLM."""
