"""Checks of arguments, which run in front of every candidate."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch


def expect(name: str, tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> None:
    if tensor.shape != shape or (dtype is not None and tensor.dtype != dtype):
        raise ValueError(
            f"{name} must be {list(shape)} {dtype or tensor.dtype}, "
            f"not {list(tensor.shape)} {tensor.dtype}"
        )


def expect_batch(batch: PagedBatch) -> None:
    requests, columns = batch.block_table.shape
    expect("query_ends", batch.query_ends, requests, dtype=torch.int32)
    expect("key_lens", batch.key_lens, requests, dtype=torch.int32)
    expect("block_table", batch.block_table, requests, columns, dtype=torch.int32)
    if not batch.block_table.is_contiguous():
        raise ValueError("block_table must be contiguous: its width is taken as the row stride")
