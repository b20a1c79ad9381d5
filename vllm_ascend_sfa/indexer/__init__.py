"""The lightning indexer: a cache of keys on every rank, and the choice of each query's top-k."""
