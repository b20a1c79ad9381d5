"""Cache writes. Every cache argument is a plane seen as flat rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.quantise import pack_main_rows, quantise_indexer_rows


def write_rows(rows: Sequence[Tensor], slots: Tensor, planes: Sequence[Tensor]) -> None:
    # Dropping the skipped rows would make shapes depend on data. They rewrite slot 0 with what it
    # already holds instead.
    live = (slots > 0) & (slots < planes[0].shape[0])
    targets = (slots * live).long()
    for values, plane in zip(map(_as_words, rows), map(_as_words, planes), strict=True):
        plane.index_copy_(0, targets, torch.where(live.unsqueeze(1), values, plane[:1]))


def _as_words(rows: Tensor) -> Tensor:
    """A2 and A3 scatter 8-bit values only on the AI-CPU. Every 8-bit row is whole int32 words."""
    return rows.view(torch.int32) if rows.dtype.itemsize == 1 else rows


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    write_rows((pack_main_rows(latent, rope, cache.dtype),), slots, (cache,))


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    rows = quantise_indexer_rows(key, key_cache.dtype)
    write_rows(rows, slots, (key_cache, scale_cache.unsqueeze(1)))
