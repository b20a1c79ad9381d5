"""Keep what vLLM's memory profile never runs inside the operators' workspace.

That workspace is reserved on every rank, and is idle while tokens are sampled and scored.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.workspace import workspace_bytes

# For each value that is put in order: it and its int64 index, CANN's own copies, and their uses.
ORDERED_VALUE_BYTES = 48


def row_tiles(num_rows: int, row_bytes: int, device: torch.device) -> list[slice]:
    """Cut rows that each need `row_bytes` of scratch memory into runs that fit the workspace."""
    size = max(workspace_bytes(device) // row_bytes, 1)
    return [slice(first, min(first + size, num_rows)) for first in range(0, num_rows, size)]


def in_order_by_tiles(logits: Tensor, width: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """New logits from `compute(rows)`, which puts `width` values of each row in order."""
    tiles = row_tiles(len(logits), width * ORDERED_VALUE_BYTES, logits.device)
    if len(tiles) == 1:
        return compute(tiles[0])
    result = torch.empty_like(logits)
    for rows in tiles:
        result[rows] = compute(rows)
    return result
