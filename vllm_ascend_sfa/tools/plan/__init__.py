"""Whether a `vllm serve` command would start, and what would fit, without cards or weights."""
