"""The fused operators as one AscendC kernel each. They read slices of wider rows in place."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.cache_write.kernels import BOTH_PARITIES
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.quantise import is_c8

# A longer step is taken for a prefill, in which one more launch does not count.
ONE_LAUNCH_TOKENS = 1024


def slot_parities(tokens: int, c8: bool) -> tuple[int, ...]:
    """One for each launch. With even and odd int8 rows apart, no core must read all the slots."""
    return (0, 1) if c8 and tokens > ONE_LAUNCH_TOKENS else (BOTH_PARITIES,)


def store_latent(
    rows: Tensor, weight: Tensor, epsilon: float, rope: Rope, slots: Tensor, cache: Planes
) -> None:
    latent, key = rows.split([LATENT_WIDTH, ROPE_WIDTH], -1)
    planes = [plane.flatten(0, 1) for plane in cache]
    targets = (*planes, None, None) if is_c8(cache) else (None, *planes)
    for parity in slot_parities(len(slots), is_c8(cache)):
        torch.ops.ascend_sfa.store_latent(
            latent, key, weight, *rope, slots.contiguous(), *targets, epsilon, parity
        )


def store_indexer_key(
    key: Tensor, norm: LayerNorm, rope: Rope, interleaved: bool, slots: Tensor, cache: Planes
) -> None:
    weight, bias, epsilon = norm
    keys, scales = cache[0].flatten(0, 1), cache[1].view(-1) if is_c8(cache) else None
    torch.ops.ascend_sfa.store_indexer_key(
        key, weight, bias, *rope, slots.contiguous(), keys, scales, epsilon, interleaved
    )


def prepare_indexer_query(
    query: Tensor, weights: Tensor, rope: Rope, interleaved: bool, c8: torch.dtype | None
) -> IndexerQuery:
    query = query.contiguous()
    values, scales, dense_weights = query, None, None
    if c8:
        values = torch.empty_like(query, dtype=c8)
        scales = query.new_empty(weights.shape, dtype=torch.float16)
        dense_weights = torch.empty_like(scales)
    elif weights.dtype == query.dtype:
        dense_weights = query.new_empty(weights.shape)
    torch.ops.ascend_sfa.prepare_indexer_query(
        query, weights, *rope, values, scales, dense_weights, interleaved
    )
    return IndexerQuery(weights if dense_weights is None else dense_weights, values, scales)


def rotate_query(
    latent: Tensor, query_rope: Tensor, rope: Rope, packed: bool
) -> tuple[Tensor, Tensor]:
    query = latent.new_empty(*latent.shape[:2], packed * LATENT_WIDTH + ROPE_WIDTH)
    torch.ops.ascend_sfa.rotate_query(query_rope, latent if packed else None, *rope, query)
    return (query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:]) if packed else (latent, query)
