"""The prolog in terms of smaller operators, for weights of any format."""

from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.mla_prolog.operands import Destination, Projection, PrologWeights, Query
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM, RMS_NORM_QUANTISED
from vllm_ascend_sfa.ops.norm_rope.operands import Normed
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog import PROJECT_HEADS, ROTATE_QUERY, STORE_LATENT
from vllm_ascend_sfa.ops.prolog.arguments import Rope


def mla_prolog(
    ops: Operators,
    x: Normed,
    down: Projection,
    up: Projection,
    weights: PrologWeights,
    rope: Rope,
    destination: Destination | None,
    packed: bool,
) -> Query:
    query_norm, latent_norm, epsilon, _ = weights
    raw_query, rows = down.of(x).split([len(query_norm), LATENT_WIDTH + ROPE_WIDTH], -1)
    if destination is not None:
        slots, cache, gather = destination
        rows, rope_of_rows = gather(rows, rope) if gather else (rows, rope)
        ops[STORE_LATENT](rows, latent_norm, epsilon, rope_of_rows, slots, cache)
    return query_of(ops, raw_query, up, weights, rope, packed)


def query_of(
    ops: Operators,
    raw_query: Tensor,
    up: Projection,
    weights: PrologWeights,
    rope: Rope,
    packed: bool,
) -> Query:
    """From the low-rank query before its norm."""
    query_norm, _, epsilon, key_up = weights
    if up.rounds:
        low_rank, _ = ops[RMS_NORM_QUANTISED](raw_query, None, query_norm, epsilon, up.static)
    else:
        low_rank = Normed(ops[RMS_NORM](raw_query, query_norm, epsilon))
    heads, key_width, _ = key_up.shape
    by_head = up.of(low_rank).unflatten(1, (heads, key_width + ROPE_WIDTH))
    query, query_rope = by_head.split([key_width, ROPE_WIDTH], -1)
    latent = ops[PROJECT_HEADS](query, key_up)
    return Query(*ops[ROTATE_QUERY](latent, query_rope, rope, packed), low_rank)
