"""Prefill under DCP: bring the requests' shards together and attend as a single rank would.

A prefill has many queries for each cached row, so moving the rows is cheaper than moving queries.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import CacheFormat, Planes, movable
from vllm_ascend_sfa.cache.layouts import ShardedLayout

# The own shard, the gathered shards and their reordered copy are alive together.
_COPIES_WHILE_GATHERING = 3


class CacheGather(NamedTuple):
    """Requests whose contexts are gathered together."""

    tokens: slice
    blocks: torch.Tensor  # what every rank contributes
    batch: PagedBatch  # the requests, with a table into the gathered cache


def gather_workspace_bytes(
    layout: ShardedLayout, cache_format: CacheFormat, max_context: int
) -> int:
    if layout.dcp_size == 1:
        return 0
    rows = _block_limit(layout, max_context) * layout.gathered.rows_per_page
    return _COPIES_WHILE_GATHERING * rows * cache_format.bytes_per_token


def plan_gathers(
    layout: ShardedLayout,
    batch: PagedBatch,
    query_starts: np.ndarray,
    request_ids: np.ndarray,
    num_blocks: np.ndarray,
    *,
    first_row: int,
    max_context: int,
) -> list[CacheGather]:
    """Group the rows from `first_row` on, so that no gather exceeds one longest request.

    Sizes come from host-side lengths alone. Under PCP a request may have two adjacent rows, which
    share its blocks.
    """
    limit = _block_limit(layout, max_context)
    repeats_request = np.diff(request_ids, prepend=-1) == 0
    new_blocks = np.where(repeats_request, 0, num_blocks)
    gathers = []
    while first_row < len(new_blocks):
        ends = new_blocks[first_row:].cumsum()
        count = max(int(np.searchsorted(ends, limit, side="right")), 1)
        rows = slice(first_row, first_row + count)
        tokens = slice(int(query_starts[rows.start]), int(query_starts[rows.stop]))
        gathers.append(_gather_of(layout, batch, rows, tokens, num_blocks[rows], new_blocks[rows]))
        first_row = rows.stop
    return gathers


def gather_cache(
    layout: ShardedLayout,
    cache: Planes,
    blocks: torch.Tensor,
    all_gather: Callable[..., torch.Tensor],
) -> Planes:
    def gather(plane: torch.Tensor) -> torch.Tensor:
        shards = all_gather(movable(plane).index_select(0, blocks).unsqueeze(0), dim=0)
        return layout.in_position_order(shards).view(plane.dtype)

    return tuple(map(gather, cache))


def _block_limit(layout: ShardedLayout, max_context: int) -> int:
    return -(-max_context // layout.gathered.rows_per_page)


def _gather_of(
    layout: ShardedLayout,
    batch: PagedBatch,
    rows: slice,
    tokens: slice,
    num_blocks: np.ndarray,
    new_blocks: np.ndarray,
) -> CacheGather:
    device = batch.block_table.device
    columns = np.arange(num_blocks.max())
    row_starts = np.arange(rows.start, rows.stop)[:, None] * batch.block_table.shape[1]
    entries = (row_starts + columns)[columns < new_blocks[:, None]]
    blocks = batch.block_table.view(-1).index_select(0, async_tensor_h2d(entries, device=device))

    first_pages = (new_blocks.cumsum() - num_blocks)[:, None]
    pages = np.where(columns < num_blocks[:, None], first_pages + columns, 0)
    replicas = pages[..., None] * layout.dcp_size + np.arange(layout.dcp_size)
    table = async_tensor_h2d(replicas.astype(np.int32), device=device)
    query_ends = batch.query_ends[rows] - tokens.start
    return CacheGather(
        tokens, blocks, PagedBatch(query_ends, batch.key_lens[rows], table.flatten(1))
    )
