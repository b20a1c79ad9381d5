"""A decode under DCP: each rank attends to its own shard, and the ranks' results are merged."""

from collections.abc import Iterator

from torch import Tensor

from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.attention import (
    PARTIAL_ATTENTION,
    PARTIAL_ATTENTION_C8,
    expect_query,
    gathered_heads,
    lse_doubt,
)
from vllm_ascend_sfa.ops.contract import expect, expect_batch
from vllm_ascend_sfa.ops.dcp import cases, kernels, portable
from vllm_ascend_sfa.ops.dcp.message import Shard, entry_width
from vllm_ascend_sfa.ops.limits import Limit, at_most, no_fp8, sixteen_bits
from vllm_ascend_sfa.ops.operator import Composition, Kernel, Operator, Portable
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def _attend_to_shard(
    latent: Tensor, rope: Tensor, cache: Planes, picks: Tensor, shard: Shard, scale: float
) -> None:
    """Attend with the whole group's heads to those positions `picks` [T, K] that the rank owns.

    Returns a message for each rank, as `message.pack` lays it out.
    """
    expect_query(latent, rope, picks)
    expect_batch(shard.batch)


def _merge_shards(message: Tensor, out: Tensor | None = None) -> None:
    """Weigh the ranks' results by the softmax of their log-sum-exp.

    Returns [T, own heads, 512], in `out` if that is given.
    """
    expect("message", message, *message.shape[:3], entry_width(message.dtype))


def _gather_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield at_most("index_topk", shapes.top_k, 2048)
    # A request's table must fit the kernel's buffer after vLLM has padded it, and a position the
    # kernel's division.
    page = shapes.block_size * shapes.dcp_size
    yield at_most("max_model_len", shapes.max_context, min(8000 * page, 2**22))


def _merge_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield at_most("the DCP size", shapes.dcp_size, 32)


ATTEND_TO_SHARD = Operator(
    "attend_to_shard",
    _attend_to_shard,
    (
        Kernel(
            kernels.attend_to_shard,
            limits=[sixteen_bits, no_fp8, gathered_heads, _gather_limits],
            doubt=lse_doubt,
        ),
        Composition(portable.attend_to_shard, (PARTIAL_ATTENTION, PARTIAL_ATTENTION_C8)),
    ),
    cases.attend_to_shard,
    used=lambda shapes: shapes.dcp_heads,
    sees=("main_c8",),
)
MERGE_SHARDS = Operator(
    "merge_shards",
    _merge_shards,
    (
        Kernel(kernels.merge_shards, limits=[sixteen_bits, _merge_limits]),
        Portable(portable.merge_shards),
    ),
    cases.merge_shards,
    used=lambda shapes: shapes.dcp_heads,
)
OPERATORS = ATTEND_TO_SHARD, MERGE_SHARDS
