"""What the attention and the indexer both need in order to be paged caches in vLLM."""
