"""Leaving out of the indexer's work the queries that pick every key they see.

The vendor's indexers would score their keys all the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, Queries, QueryRun
from vllm_ascend_sfa.cache.constants import counting, scalar
from vllm_ascend_sfa.cache.short_queries import Pieces, count_short, upload
from vllm_ascend_sfa.ops.indexing import take


class ScoredQueries(NamedTuple):
    tokens: slice  # from the first query that needs scores to the last; only these are projected
    batch: PagedBatch  # of `tokens`, as are the next two
    runs: list[QueryRun]
    context_bounds: list[int]
    settled: Tensor  # [T, K]: the picks of the queries that need none, and -1 for the others
    has_gaps: bool  # whether some of those lie within `tokens`

    def fill_around(self, picks: Tensor) -> tuple[Tensor, Tensor | None]:
        """Write the picks outside `tokens`. Returns the other rows, and what is settled of them."""
        for outside in (slice(0, self.tokens.start), slice(self.tokens.stop, len(picks))):
            if outside.start < outside.stop:
                picks[outside] = self.settled[outside]
        return picks[self.tokens], self.settled[self.tokens] if self.has_gaps else None


def plan_scores(
    queries: Queries,
    most_keys: int,
    top_k: int,
    group: Callable[[np.ndarray, np.ndarray], tuple[list[QueryRun], list[int]]],
) -> ScoredQueries | None:
    """A query with at most `most_keys` keys picks them all. None if there is no such query.

    `group` makes runs and their bounds from the rows' query lengths and contexts.
    """
    short = count_short(queries, most_keys)
    if not short.any():
        return None
    pieces = Pieces.cut(queries.lens, short)
    settled, scored = _all_visible(queries, pieces, top_k), np.flatnonzero(pieces.has_keys)
    if not len(scored):
        return ScoredQueries(slice(0, 0), queries.batch, [], [], settled, False)
    inner = Pieces(*(each[scored[0] : scored[-1] + 1] for each in pieces))
    start = int(pieces.lens[: scored[0]].sum())
    tokens = slice(start, start + int(inner.lens.sum()))
    runs, bounds = group(inner.lens, queries.contexts[inner.rows] * inner.has_keys)
    has_gaps = not inner.has_keys.all()
    return ScoredQueries(tokens, inner.of(queries.batch), runs, bounds, settled, has_gaps)


def _all_visible(queries: Queries, pieces: Pieces, top_k: int) -> Tensor:
    rows, key_lens = pieces.rows.repeat(pieces.lens), queries.batch.key_lens
    later_queries = queries.lens.cumsum()[rows] - 1 - np.arange(len(rows))
    hidden = np.where(pieces.has_keys.repeat(pieces.lens), queries.contexts[rows], later_queries)
    visible = take(key_lens, upload(rows, key_lens.device)).sub_(upload(hidden, key_lens.device))
    positions = counting(top_k, visible.device)
    return torch.where(positions < visible.unsqueeze(1), positions, scalar(-1, visible.device))
