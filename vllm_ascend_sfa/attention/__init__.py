"""Sparse latent attention over the main cache, which DCP shards between ranks."""
