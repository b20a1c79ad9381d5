"""Choosing the queries for which dense attention is cheaper, among those that pick every key.

The sparse operators fetch a query's rows, and expand 8-bit ones, for that query alone. Dense
attention copies a request's rows once for all its queries, but takes more launches.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_sfa.cache.short_queries import upload
from vllm_ascend_sfa.ops.dense.runs import PAGE, DenseRun

# This also bounds the memory of the copied rows.
_MOST_COPIED_ROWS_PER_QUERY = 8
# A launch takes about as long as the sparse operator needs for this many queries with top-k picks.
_QUERIES_PER_LAUNCH = 8
# With these a part's copies of rows and of queries fit the operators' workspace.
_PART_TOKENS, _PART_HEADS = 8192, 2**18


class DensePart(NamedTuple):
    """Runs whose keys are copied together."""

    tokens: slice  # from the first run to the last
    blocks: torch.Tensor
    runs: list[DenseRun]  # counted within `tokens`


class DenseQueries:
    """The first `counts` queries of each row, out of the `short` that could attend densely."""

    def __init__(
        self,
        lens: np.ndarray,
        contexts: np.ndarray,
        short: np.ndarray,
        most_keys: int,
        block_size: int,
    ) -> None:
        self._block_size, earlier = block_size, contexts - lens
        self._starts, self._key_lens = lens.cumsum() - lens, earlier + short
        unit = math.lcm(PAGE, block_size)
        self._copied = -(-self._key_lens // unit) * unit
        counts = np.where(self._copied <= _MOST_COPIED_ROWS_PER_QUERY * short, short, 0)
        pairs = counts * earlier + counts * (counts + 1) // 2
        self.counts = counts
        for run in self._runs(np.flatnonzero(counts)):
            if pairs[run].sum() < _QUERIES_PER_LAUNCH * most_keys:
                counts[run] = 0

    def parts(self, table: np.ndarray, heads: int, device: torch.device) -> list[DensePart]:
        """`table` lists each row's blocks."""
        span = min(_PART_TOKENS, _PART_HEADS // heads)
        rows, parts = np.flatnonzero(self.counts), []
        while len(rows):
            ends = (self._starts + self.counts)[rows] - self._starts[rows[0]]
            count = max(int(np.searchsorted(ends, span, side="right")), 1)
            parts.append(self._part(rows[:count], table, device))
            rows = rows[count:]
        return parts

    def _runs(self, rows: np.ndarray) -> list[np.ndarray]:
        """Cut `rows` wherever other queries come between."""
        starts = self._starts[rows]
        return np.split(rows, np.flatnonzero((starts + self.counts[rows])[:-1] < starts[1:]) + 1)

    def _part(self, rows: np.ndarray, table: np.ndarray, device: torch.device) -> DensePart:
        blocks, runs, first_page, first = [], [], 0, int(self._starts[rows[0]])
        for run in self._runs(rows):
            key_lens, pages = self._key_lens[run], self._copied[run] // PAGE
            for row, keys in zip(run, key_lens, strict=True):
                positions = np.arange(0, self._copied[row], self._block_size).clip(max=keys - 1)
                blocks.append(table[row, positions // self._block_size])
            columns = np.minimum(np.arange(pages.max()), pages[:, None] - 1)
            page_table = upload(first_page + (pages.cumsum() - pages)[:, None] + columns, device)
            first_page += pages.sum()
            ends = self.counts[run].cumsum().tolist()
            start = int(self._starts[run[0]]) - first
            runs.append(DenseRun(start, ends, key_lens.tolist(), page_table))
        tokens = slice(first, first + runs[-1].stop)
        return DensePart(tokens, upload(np.concatenate(blocks), device), runs)
