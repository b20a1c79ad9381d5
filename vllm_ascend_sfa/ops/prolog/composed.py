"""The fused operators in terms of the small ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
)
from vllm_ascend_sfa.ops.cache_write import write_indexer, write_main
from vllm_ascend_sfa.ops.indexer import QUANTISE_QUERY, ROTATE_HEADS
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM, ROPE
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.quantise import is_c8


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
    key = ops[ROTATE_HEADS](key.unsqueeze(1), rope.cos, rope.sin, interleaved, is_c8(cache))
    write_indexer(ops, key.squeeze(1), slots, cache)


def prepare_indexer_query(
    ops: Operators,
    query: Tensor,
    weights: Tensor,
    rope: Rope,
    interleaved: bool,
    c8: torch.dtype | None,
) -> IndexerQuery:
    query = ops[ROTATE_HEADS](query, rope.cos, rope.sin, interleaved, c8 is not None)
    return ops[QUANTISE_QUERY](query, weights, c8) if c8 else IndexerQuery(weights, query)


def rotate_query(
    ops: Operators, latent: Tensor, query_rope: Tensor, rope: Rope, packed: bool
) -> tuple[Tensor, Tensor]:
    query_rope = ops[ROPE](query_rope, rope.cos, rope.sin, True)
    if not packed:
        return latent, query_rope
    query = torch.cat([latent, query_rope], -1).contiguous()
    return query[..., :LATENT_WIDTH], query[..., LATENT_WIDTH:]
