"""`enable_dsa_cp`: the ranks of a TP group each select for a share of the queries.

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
        self._query_ends, self._key_lens = self._table.new_zeros(2, 2 * max_rows)
        self._tokens, self._gathered_rows = self._table.new_zeros(2, max_tokens)

    def fill(self, dealt: Deal, whole: PagedBatch) -> tuple[PagedBatch, QueryShare]:
        def upload(values: np.ndarray, buffer: torch.Tensor) -> torch.Tensor:
            return async_tensor_h2d(values.astype(np.int32), out=buffer[: len(values)])

        requests = async_tensor_h2d(dealt.piece_requests, device=self._table.device)
        table = self._table[: len(requests)]
        torch.index_select(whole.block_table, 0, requests, out=table)
        # Without the later queries' keys the mask stays causal. Padding has none to lose.
        key_lens = upload(-dealt.later_queries, self._key_lens)
        key_lens.add_(whole.key_lens.index_select(0, requests)).clamp_(min=0)
        batch = PagedBatch(upload(dealt.piece_lens.cumsum(), self._query_ends), key_lens, table)
        rows = upload(dealt.gathered_rows, self._gathered_rows)
        return batch, QueryShare(upload(dealt.tokens, self._tokens), dealt.width, rows)
