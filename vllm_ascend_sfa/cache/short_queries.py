"""Queries that see so few keys that the top-k holds them all. They need no scores and no picks.

They are the first queries of their request. No tensor is reordered to set them apart: they become a
request without keys, which the vendor's paged operators pass over.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.cache.batch import PagedBatch, Queries


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return async_tensor_h2d(values.astype(np.int32), device=device)


def count_short(queries: Queries, most_keys: int) -> np.ndarray:
    """How many of each row's queries are sure to see at most `most_keys` keys."""
    return (most_keys - (queries.contexts - queries.lens)).clip(0, queries.lens)


class Pieces(NamedTuple):
    """Stretches of a batch's rows, on the host. One that has keys ends its row, and has all."""

    rows: np.ndarray
    lens: np.ndarray
    has_keys: np.ndarray

    @classmethod
    def cut(cls, lens: np.ndarray, without_keys: np.ndarray) -> Self:
        """Part the first `without_keys` queries of each row from the others."""
        halves = np.stack((without_keys, lens - without_keys), 1).ravel()
        kept = np.flatnonzero(halves)
        return cls(kept // 2, halves[kept], kept % 2 == 1)

    def of(self, batch: PagedBatch) -> PagedBatch:
        """Only the device knows the length of a request whose drafts are still being verified."""
        device = batch.key_lens.device
        rows = upload(self.rows, device)
        key_lens = batch.key_lens.index_select(0, rows).mul_(upload(self.has_keys, device))
        ends = upload(self.lens.cumsum(), device)
        return PagedBatch(ends, key_lens, batch.block_table.index_select(0, rows))
