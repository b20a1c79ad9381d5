"""Engines of both plugins on the dry NPU, and the counts that `launches.py` takes from them."""
