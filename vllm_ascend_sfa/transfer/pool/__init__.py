"""A pool of cached blocks that engines share, on vLLM's client of Mooncake's store."""
