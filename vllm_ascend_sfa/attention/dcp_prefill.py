"""Prefill under DCP: bring the requests' shards together and attend as a single rank would.

A prefill has many queries for each cached row, so moving the rows is cheaper than moving queries.
A block is moved once, however many requests of a group share it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_sfa.cache.formats import CacheFormat, Planes, movable
from vllm_ascend_sfa.cache.layouts import ShardedLayout

# The workspace, in whole contexts of the longest request.
_CONTEXTS_IN_WORKSPACE = 3


class GatherGroup(NamedTuple):
    """Rows of a step whose contexts are gathered together."""

    rows: np.ndarray  # ascending
    blocks: np.ndarray  # what every rank contributes
    table: np.ndarray  # for each row, its blocks in what `gather_cache` returns


def gather_workspace_bytes(
    layout: ShardedLayout, cache_format: CacheFormat, max_context: int
) -> int:
    if layout.dcp_size == 1:
        return 0
    rows = _longest_in_blocks(layout, max_context) * layout.gathered.rows_per_page
    return _CONTEXTS_IN_WORKSPACE * rows * cache_format.bytes_per_token


def plan_gathers(
    layout: ShardedLayout, blocks_of_rows: Sequence[np.ndarray], max_context: int
) -> list[GatherGroup]:
    """Group the rows so that each gather fits the workspace.

    Rows that share any block share their first. They stay in one group unless they alone overflow
    it. Every rank gets the same blocks from the scheduler, and so makes the same gathers, also
    where PCP has cut a request into two rows on one rank and not on another.
    """
    limit = _block_limit(layout, max_context)
    families: dict[int, list[int]] = {}
    for row, blocks in enumerate(blocks_of_rows):
        families.setdefault(int(blocks[0]), []).append(row)

    groups: list[list[int]] = [[]]
    held: set[int] = set()

    def add(rows: list[int], blocks: set[int]) -> None:
        if held and len(held) + len(blocks - held) > limit:
            groups.append([])
            held.clear()
        groups[-1] += rows
        held.update(blocks)

    for family in families.values():
        together = set(np.concatenate([blocks_of_rows[row] for row in family]).tolist())
        if len(together) <= limit:
            add(family, together)
        else:
            # Sorted by their blocks, the rows with the longest common prefixes are neighbours.
            for own, row in sorted((blocks_of_rows[row].tolist(), row) for row in family):
                add([row], set(own))
    return [_group_of(layout, sorted(rows), blocks_of_rows) for rows in groups]


def gather_cache(
    layout: ShardedLayout,
    cache: Planes,
    blocks: torch.Tensor,
    all_gather: Callable[..., torch.Tensor],
) -> Planes:
    def gather(plane: torch.Tensor) -> torch.Tensor:
        shards = all_gather(movable(plane).index_select(0, blocks).unsqueeze(0), dim=0)
        whole = shards.flatten(0, 1) if _deals_blocks(layout) else layout.in_position_order(shards)
        return whole.view(plane.dtype)

    return tuple(map(gather, cache))


def _deals_blocks(layout: ShardedLayout) -> bool:
    """If so, a rank's block holds consecutive positions, and is used where it arrives."""
    return layout.interleave == layout.block_size


def _longest_in_blocks(layout: ShardedLayout, max_context: int) -> int:
    return -(-max_context // layout.gathered.rows_per_page)


def _block_limit(layout: ShardedLayout, max_context: int) -> int:
    """Beside the gathered shards, first the rank's own is alive, and then their reordered copy."""
    ranks = layout.dcp_size
    shards = ranks + 1 if _deals_blocks(layout) else 2 * ranks
    return _CONTEXTS_IN_WORKSPACE * _longest_in_blocks(layout, max_context) * ranks // shards


def _group_of(
    layout: ShardedLayout, rows: list[int], blocks_of_rows: Sequence[np.ndarray]
) -> GatherGroup:
    lists = [blocks_of_rows[row] for row in rows]
    blocks, places = np.unique(np.concatenate(lists), return_inverse=True)
    counts = np.array([len(each) for each in lists])
    pages = np.zeros((len(rows), counts.max(), 1), np.int32)
    pages[np.arange(counts.max()) < counts[:, None], 0] = places
    ranks = np.arange(layout.dcp_size)
    table = pages + ranks * len(blocks) if _deals_blocks(layout) else pages * len(ranks) + ranks
    return GatherGroup(np.array(rows), blocks, table.reshape(len(rows), -1))
