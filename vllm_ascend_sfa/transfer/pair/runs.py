"""Which rows of which shard hold a span of positions, as runs that are adjacent on both sides."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple, Self

import numpy as np

from vllm_ascend_sfa.cache.layouts import CacheLayout, ShardedLayout


class Placement(NamedTuple):
    """A layout as one rule: stretches of `interleave` positions are dealt to the shards in turn."""

    page_rows: int
    shards: int
    interleave: int

    @classmethod
    def of(cls, layout: CacheLayout) -> Self:
        if isinstance(layout, ShardedLayout) and layout.dcp_size > 1:
            return cls(layout.rows_per_page, layout.dcp_size, layout.interleave)
        return cls(layout.rows_per_page, 1, layout.rows_per_page)

    def locate(self, positions: np.ndarray, blocks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each position, and its row in that shard's plane."""
        page, offset = np.divmod(positions, self.page_rows * self.shards)
        stretch, within = np.divmod(offset, self.interleave)
        turn, shard = np.divmod(stretch, self.shards)
        first_rows = np.asarray(blocks, np.int64)[page] * self.page_rows
        return shard, first_rows + turn * self.interleave + within


class Side(NamedTuple):
    placement: Placement
    blocks: Sequence[int]  # the request's. Block 0 stands for one that has left a window.


class Runs(NamedTuple):
    sources: np.ndarray  # the first row of each
    targets: np.ndarray
    rows: np.ndarray


def plan_runs(source: Side, target: Side, target_shard: int, span: range) -> dict[int, Runs]:
    """By source shard, the fewest runs that fill what one target shard has of these positions.

    Raises LookupError if the source lacks one of them.
    """
    # Between two multiples of this, neither side changes its shard or its page.
    step = gcd(source.placement.interleave, target.placement.interleave)
    firsts = np.arange(span.start - span.start % step, span.stop, step).clip(span.start)
    lengths = np.diff(firsts, append=span.stop)

    owners, targets = target.placement.locate(firsts, target.blocks)
    wanted = (owners == target_shard) & (targets >= target.placement.page_rows) & (lengths > 0)
    firsts, lengths, targets = firsts[wanted], lengths[wanted], targets[wanted]
    shards, sources = source.placement.locate(firsts, source.blocks)
    if (missing := firsts[sources < source.placement.page_rows]).size:
        raise LookupError(f"position {missing[0]} is in no block")
    pieces = np.stack((sources, targets, lengths))
    return {shard: _merged(*pieces[:, shards == shard]) for shard in np.unique(shards).tolist()}


def _merged(sources: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> Runs:
    continues = (np.diff(sources) == rows[:-1]) & (np.diff(targets) == rows[:-1])
    firsts = np.flatnonzero(np.append(True, ~continues))
    return Runs(sources[firsts], targets[firsts], np.add.reduceat(rows, firsts))
