"""The bound on the scratch memory of a tiled operator."""

import torch

# A tile, the previous tile's remains and their smaller companions are alive together.
_TILES_PER_WORKSPACE = 8


def tile_elements(device: torch.device) -> int:
    """How many fp32 values a tile holds: a CPU wants it in cache, an NPU wants few launches."""
    return 1 << 20 if device.type == "cpu" else 1 << 24


def workspace_bytes(device: torch.device) -> int:
    """The most that one indexer or attention call allocates beyond its results."""
    return _TILES_PER_WORKSPACE * 4 * tile_elements(device)
