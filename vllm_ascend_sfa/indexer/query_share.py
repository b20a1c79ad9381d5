"""`enable_dsa_cp` in a step that is not split: each TP rank selects for a share of the queries.

Every rank holds all keys, so a share is just another batch. A long request is cut into twice as
many chunks as there are ranks and dealt zigzag, because later queries have more keys to score.
"""

from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.cache.batch import PagedBatch


class Deal(NamedTuple):
    """One rank's share, on the host. A piece is a stretch of one request's queries."""

    tokens: np.ndarray  # in batch order
    width: int  # the largest share, to which all are padded
    gathered_rows: np.ndarray  # each token's row among the padded shares of all ranks
    piece_requests: np.ndarray
    piece_lens: np.ndarray
    later_queries: np.ndarray  # how many queries of its request follow each piece


class QueryShare(NamedTuple):
    tokens: torch.Tensor
    width: int
    gathered_rows: torch.Tensor


def deal(query_lens: np.ndarray, ranks: int, rank: int) -> Deal:
    requests = np.arange(len(query_lens)).repeat(query_lens)
    lens = query_lens[requests]
    offsets = np.arange(len(requests)) - (query_lens.cumsum() - query_lens)[requests]
    chunks = offsets * 2 * ranks // lens
    # Short requests, such as decodes, stay whole and take turns.
    owners = np.where(
        lens < 2 * ranks, requests % ranks, np.minimum(chunks, 2 * ranks - 1 - chunks)
    )

    counts = np.bincount(owners, minlength=ranks)
    width = int(counts.max())
    by_owner = owners.argsort(kind="stable")
    padding_before = np.arange(ranks) * width - (counts.cumsum() - counts)
    gathered_rows = np.empty_like(by_owner)
    gathered_rows[by_owner] = np.arange(len(owners)) + padding_before[owners[by_owner]]

    tokens = np.flatnonzero(owners == rank)
    later = (lens - 1 - offsets)[tokens]
    ends_piece = (later == 0) | (np.diff(tokens, append=-1) != 1)
    piece_lens = np.diff(np.flatnonzero(ends_piece), prepend=-1)
    return Deal(
        tokens, width, gathered_rows, requests[tokens[ends_piece]], piece_lens, later[ends_piece]
    )


class ShareBuffers:
    """A deal on the device. Graphs keep these addresses, so every step is written into them."""

    def __init__(self, max_rows: int, columns: int, max_tokens: int, device: torch.device) -> None:
        self._table = torch.zeros(2 * max_rows, columns, dtype=torch.int32, device=device)
        per_piece = self._table.new_zeros(4, 2 * max_rows)
        self._query_ends, self._key_lens, self._requests, self._later_queries = per_piece
        self._tokens, self._gathered_rows = self._table.new_zeros(2, max_tokens)

    def fill(self, dealt: Deal, whole: PagedBatch) -> tuple[PagedBatch, QueryShare]:
        def upload(values: np.ndarray, buffer: torch.Tensor) -> torch.Tensor:
            return async_tensor_h2d(values.astype(np.int32), out=buffer[: len(values)])

        requests = upload(dealt.piece_requests, self._requests)
        upload(dealt.later_queries, self._later_queries)
        table = torch.index_select(whole.block_table, 0, requests, out=self._table[: len(requests)])
        query_ends = upload(dealt.piece_lens.cumsum(), self._query_ends)
        batch = PagedBatch(query_ends, self.count_keys(len(requests), whole.key_lens), table)
        rows = upload(dealt.gathered_rows, self._gathered_rows)
        return batch, QueryShare(upload(dealt.tokens, self._tokens), dealt.width, rows)

    def count_keys(self, pieces: int, whole_lens: torch.Tensor) -> torch.Tensor:
        """A piece lacks the keys of its request's later queries, so the mask stays causal."""
        lens = torch.index_select(
            whole_lens, 0, self._requests[:pieces], out=self._key_lens[:pieces]
        )
        return lens.sub_(self._later_queries[:pieces])
