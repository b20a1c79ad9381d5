"""The vendor's lightning indexers. They read every length on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.padding import past_last_request
from vllm_ascend_sfa.ops.quantise import head_weights, indexer_scale
from vllm_ascend_sfa.ops.vendor_quantise import quantise

_CAUSAL = 3
_SCALE_PER_TOKEN_AND_HEAD = 0


def select_topk(
    query: Tensor,
    weights: Tensor,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
) -> None:
    if not out.numel():
        return
    if weights.dtype != torch.float32:
        weights = weights.to(query.dtype)
    picks, _ = torch.ops.npu.npu_lightning_indexer(
        query.contiguous(),
        cache[0].unsqueeze(2),
        weights.contiguous(),
        **_paged_arguments(batch, out),
    )
    _store(picks, batch, out)


def select_topk_with_narrow_weights(
    query: Tensor,
    weights: Tensor,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
) -> None:
    """A 950 takes no fp32 weights."""
    select_topk(query, weights.to(query.dtype), cache, batch, out, runs, context_bounds)


def select_topk_c8(
    query: Tensor,
    weights: Tensor,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
) -> None:
    if not out.numel():
        return
    keys, key_scales = cache
    values, query_scales = quantise(query.contiguous(), keys.dtype)
    picks = torch.ops.npu.npu_quant_lightning_indexer(
        values,
        keys.unsqueeze(2),
        head_weights(weights, keys.dtype).contiguous(),
        indexer_scale(query_scales, keys.dtype),
        key_scales,
        query_quant_mode=_SCALE_PER_TOKEN_AND_HEAD,
        key_quant_mode=_SCALE_PER_TOKEN_AND_HEAD,
        **_paged_arguments(batch, out),
    )
    _store(picks, batch, out)


def _paged_arguments(batch: PagedBatch, out: Tensor) -> dict[str, Any]:
    return {
        "actual_seq_lengths_query": batch.query_ends.contiguous(),
        "actual_seq_lengths_key": batch.key_lens.contiguous(),
        "block_table": batch.block_table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": out.shape[1],
        "sparse_mode": _CAUSAL,
    }


def _store(picks: Tensor, batch: PagedBatch, out: Tensor) -> None:
    padding = past_last_request(batch, out.shape[0]).unsqueeze(1)
    torch.where(padding, out.new_full((1,), -1), picks.squeeze(1), out=out)
