"""The fused operators in terms of the small ones."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
    half_dtype,
)
from vllm_ascend_sfa.ops.cache_write import write_indexer, write_main
from vllm_ascend_sfa.ops.indexer import QUANTISE_QUERY
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.matmul import linear
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM, ROPE
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.quantise import hadamard, is_c8


def store_latent(
    ops: Operators,
    rows: Tensor,
    weight: Tensor,
    epsilon: float,
    rope: Rope,
    slots: Tensor,
    cache: Planes,
) -> None:
    latent, key_rope = rows.split([LATENT_WIDTH, ROPE_WIDTH], -1)
    key_rope = ops[ROPE](key_rope.unsqueeze(1), rope.cos, rope.sin, True).squeeze(1)
    write_main(ops, ops[RMS_NORM](latent, weight, epsilon), key_rope, slots, cache)


def store_indexer_key(
    ops: Operators,
    key: Tensor,
    norm: LayerNorm,
    rope: Rope,
    interleaved: bool,
    slots: Tensor,
    cache: Planes,
) -> None:
    key = F.layer_norm(key, (INDEXER_WIDTH,), norm.weight, norm.bias, norm.epsilon)
    _rotate_in_place(ops, key.unsqueeze(1), rope, interleaved)
    write_indexer(ops, _spread(key) if is_c8(cache) else key, slots, cache)


def prepare_indexer_query(
    ops: Operators,
    query: Tensor,
    weights: Tensor,
    rope: Rope,
    interleaved: bool,
    c8: torch.dtype | None,
) -> IndexerQuery:
    _rotate_in_place(ops, query, rope, interleaved)
    return ops[QUANTISE_QUERY](_spread(query), weights, c8) if c8 else IndexerQuery(weights, query)


def rotate_query(
    ops: Operators, latent: Tensor, query_rope: Tensor, rope: Rope, packed: bool
) -> tuple[Tensor, Tensor]:
    query_rope = ops[ROPE](query_rope, rope.cos, rope.sin, True)
    if not packed:
        return latent, query_rope
    query = torch.cat([latent, query_rope], -1).contiguous()
    return query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:]


def _rotate_in_place(ops: Operators, x: Tensor, rope: Rope, interleaved: bool) -> None:
    x[..., :ROPE_WIDTH] = ops[ROPE](x[..., :ROPE_WIDTH], rope.cos, rope.sin, interleaved)


def _spread(x: Tensor) -> Tensor:
    return linear(x, _hadamard(x.dtype, x.device)).to(half_dtype(x.dtype))


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The memory profile makes it, before any capture."""
    return hadamard(INDEXER_WIDTH).to(device, dtype)
