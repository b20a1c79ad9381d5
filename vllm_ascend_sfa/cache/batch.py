"""How the tokens of a step map to requests and their cache blocks.

Addresses are int32, and use only products, sums, floor division and comparisons. A2 and A3 run
searches and most int64 work on the AI-CPU, and may round an int32 `alpha` or remainder above 2^24.
"""

from typing import NamedTuple

import numpy as np
import torch


class PagedBatch(NamedTuple):
    """R requests as int32 device tensors, in the form that the vendor's operators take.

    Query i of a request with n queries sees its first `key_len - (n - 1 - i)` keys. A step's
    padding is a request of its own, in the null block (`padding.py`). The vendor's operators leave
    the rows of tokens past the last end unwritten.
    """

    query_ends: torch.Tensor  # [R], cumulative, with no leading zero
    key_lens: torch.Tensor  # [R], this step's tokens included
    block_table: torch.Tensor  # [R, columns], contiguous


class Queries(NamedTuple):
    """A batch with what the host knows of it. A row is a request, or consecutive queries of one."""

    batch: PagedBatch
    lens: np.ndarray
    contexts: np.ndarray  # at least `batch.key_lens`, and for a prefill exactly that
    rows: np.ndarray  # where each is in vLLM's batch, in ascending order


class QueryRun(NamedTuple):
    """Consecutive requests with equally many queries, known on the host."""

    num_requests: int
    query_len: int


def first_rows(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """`tensor[:count]`, without the cost of a view where that is all of it."""
    return tensor if tensor.shape[0] <= count else tensor[:count]


def segment_of_indices(ends: torch.Tensor, count: int) -> torch.Tensor:
    """For each index below `count`, how many of the cumulative int32 `ends` it has reached."""
    indices = torch.arange(count, dtype=torch.int32, device=ends.device)
    return (indices.unsqueeze(1) >= ends).sum(1, dtype=torch.int32)


def request_of_tokens(query_ends: torch.Tensor, num_tokens: int) -> torch.Tensor:
    """The request of each token, or -1 for padding."""
    requests = segment_of_indices(query_ends, num_tokens)
    return requests.masked_fill_(requests == query_ends.shape[0], -1)


def keep_picks(picks: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """Move the `kept` entries of each row of [T, K] to its front, in order, and fill up with -1.

    The vendor's attention stops reading a row at its first -1.
    """
    tokens, width = picks.shape
    # The others all land in a spare first column, so the shapes stay fixed.
    columns = kept.cumsum(1, dtype=torch.int32).mul_(kept)
    packed = picks.new_full((tokens, width + 1), -1).scatter_(1, columns, picks)
    return packed[:, 1:].contiguous()


def paged_slots(
    block_table: torch.Tensor, block_size: int, requests: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """The int32 cache row of each position, or -1 where its request or position is negative.

    `requests` broadcasts against `positions`. A padding token may carry any position.
    """
    columns, pages = block_table.shape[1], positions // block_size
    entries = requests.clamp(min=0) * columns + pages.clamp(0, columns - 1)
    blocks = block_table.view(-1).index_select(0, entries.view(-1)).view_as(entries)
    slots = ((blocks - pages) * block_size + positions).int()
    return slots.masked_fill_((requests < 0) | (positions < 0), -1)
