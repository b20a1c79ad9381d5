"""Moved to `ops.indexing`."""

from vllm_ascend_sfa.ops.indexing import (
    arange_like,
    ban_tokens,
    find_owners,
    locate_items,
    store_where,
    take,
    take_cells,
)

__all__ = [
    "arange_like",
    "ban_tokens",
    "find_owners",
    "locate_items",
    "store_where",
    "take",
    "take_cells",
]
