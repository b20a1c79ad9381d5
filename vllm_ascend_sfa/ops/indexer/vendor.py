"""The vendor's lightning indexers. They read every length on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.indexer import portable
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.quantise import head_weights, indexer_scale
from vllm_ascend_sfa.ops.vendor_quantise import quantise

_CAUSAL = 3
_SCALE_PER_TOKEN_AND_HEAD = 0


def select_topk(
    query: IndexerQuery,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
    settled: Tensor | None = None,
) -> None:
    if not out.numel():
        return
    weights, values, _ = query
    if weights.dtype != torch.float32:
        weights = weights.to(values.dtype)
    picks, _ = torch.ops.npu.npu_lightning_indexer(
        values.contiguous(),
        cache[0].unsqueeze(2),
        weights.contiguous(),
        **_paged_arguments(batch, out),
    )
    _store(picks.squeeze(1), settled, out)


def select_topk_with_narrow_weights(
    query: IndexerQuery,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
    settled: Tensor | None = None,
) -> None:
    """A 950 takes no fp32 weights."""
    narrow = query._replace(weights=query.weights.to(query.values.dtype))
    select_topk(narrow, cache, batch, out, runs, context_bounds, settled=settled)


def select_topk_c8(
    query: IndexerQuery,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
    settled: Tensor | None = None,
) -> None:
    if not out.numel():
        return
    keys, key_scales = cache
    picks = torch.ops.npu.npu_quant_lightning_indexer(
        query.values,
        keys.unsqueeze(2),
        query.weights.contiguous(),
        query.scales,
        key_scales,
        query_quant_mode=_SCALE_PER_TOKEN_AND_HEAD,
        key_quant_mode=_SCALE_PER_TOKEN_AND_HEAD,
        **_paged_arguments(batch, out),
    )
    _store(picks.squeeze(1), settled, out)


def quantise_query(query: Tensor, weights: Tensor, c8: torch.dtype) -> IndexerQuery:
    if not query.numel():
        return portable.quantise_query(query, weights, c8)
    values, scales = quantise(query.contiguous(), c8)
    return IndexerQuery(head_weights(weights, c8), values, indexer_scale(scales, c8))


def _store(picks: Tensor, settled: Tensor | None, out: Tensor) -> None:
    """For a request without keys the vendor scores nothing, and writes -1."""
    if settled is None:
        out.copy_(picks)
    else:
        torch.maximum(picks, settled, out=out)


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
