"""A step's tokens, positions, tables and slots, in place of vLLM's Triton kernels."""
