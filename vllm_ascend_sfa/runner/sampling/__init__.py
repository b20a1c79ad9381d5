"""From logits to tokens and logprobs, in place of vLLM's Triton kernels."""
