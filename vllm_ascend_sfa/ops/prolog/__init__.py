"""What lies between a layer's projections and its indexer and attention, in few launches.

Inputs may be slices of a projection's wider rows. `Rope` and its pairings are those of `ROPE`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.cache_write import WRITE_INDEXER_C8, WRITE_MAIN_C8, WRITE_ROWS
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.indexer import QUANTISE_QUERY, ROTATE_HEADS
from vllm_ascend_sfa.ops.limits import Limit, among, at_most, no_fp8, sixteen_bits
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM, ROPE
from vllm_ascend_sfa.ops.operator import Composition, Kernel, Operator, Portable, Vendor
from vllm_ascend_sfa.ops.prolog import cases, composed, heads, kernels, vendor
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def _expect_rope(rope: Rope, x: Tensor) -> None:
    expect("cos", rope.cos, x.shape[0], ROPE_WIDTH, dtype=x.dtype)
    expect("sin", rope.sin, x.shape[0], ROPE_WIDTH, dtype=x.dtype)


def _store_latent(
    rows: Tensor, weight: Tensor, epsilon: float, rope: Rope, slots: Tensor, cache: Planes
) -> None:
    """Store rows [T, 576]: the first 512 RMS-normed, the last 64 rotated as neighbours."""
    expect("rows", rows, slots.shape[0], LATENT_WIDTH + ROPE_WIDTH)
    expect("weight", weight, LATENT_WIDTH, dtype=rows.dtype)
    _expect_rope(rope, rows)


def _store_indexer_key(
    key: Tensor, norm: LayerNorm, rope: Rope, interleaved: bool, slots: Tensor, cache: Planes
) -> None:
    """Store key [T, 128] after its norm and the rope of its first 64.

    For an 8-bit cache it is then multiplied by `hadamard`. Each step rounds to the key's type.
    """
    expect("key", key, slots.shape[0], INDEXER_WIDTH)
    expect("weight", norm.weight, INDEXER_WIDTH, dtype=torch.float32)
    expect("bias", norm.bias, INDEXER_WIDTH, dtype=torch.float32)
    _expect_rope(rope, key)


def _prepare_indexer_query(
    query: Tensor, weights: Tensor, rope: Rope, interleaved: bool, c8: torch.dtype | None
) -> None:
    """The `IndexerQuery` of query [T, N, 128], which it may overwrite, and head weights [T, N].

    Each head is rotated, and for a cache of type `c8` quantised, as a key is.
    """
    tokens, count, _ = query.shape
    expect("query", query, tokens, count, INDEXER_WIDTH)
    expect("weights", weights, tokens, count)
    _expect_rope(rope, query)


def _rotate_query(latent: Tensor, query_rope: Tensor, rope: Rope, packed: bool) -> None:
    """Latent [T, N, 512] as it is, and query_rope [T, N, 64] rotated as neighbours.

    If `packed`, the two results are the halves of one dense [T, N, 576] tensor.
    """
    expect("latent", latent, *query_rope.shape[:2], LATENT_WIDTH, dtype=query_rope.dtype)
    expect("query_rope", query_rope, *latent.shape[:2], ROPE_WIDTH)
    _expect_rope(rope, latent)


def _project_heads(x: Tensor, weight: Tensor) -> None:
    """x [T, N, A] times each head's own weight [N, A, B]."""
    expect("weight", weight, *x.shape[1:], weight.shape[2], dtype=x.dtype)


def _head_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    widest = max(LATENT_WIDTH, shapes.key_width)
    yield at_most("the head count of a rank", shapes.heads, 65535 // widest)
    sizes = range(16, 65536, 16)
    yield among("qk_nope_head_dim", shapes.key_width, sizes, "multiples of 16")
    yield among("v_head_dim", shapes.value_width, sizes, "multiples of 16")


STORE_LATENT = Operator(
    "store_latent",
    _store_latent,
    (
        Kernel(kernels.store_latent, limits=[sixteen_bits, no_fp8]),
        Vendor(
            vendor.store_latent,
            meant_for=lambda shapes, chip: not shapes.main_c8,
            limits=[sixteen_bits],
            doubt=lambda shapes: "repeated slot",  # skipped rows share one, which its page forbids
        ),
        Composition(composed.store_latent, (RMS_NORM, ROPE, WRITE_ROWS, WRITE_MAIN_C8)),
    ),
    cases.store_latent,
    sees=("main_c8",),
)
STORE_INDEXER_KEY = Operator(
    "store_indexer_key",
    _store_indexer_key,
    (
        Kernel(kernels.store_indexer_key, limits=[sixteen_bits, no_fp8]),
        Composition(composed.store_indexer_key, (ROPE, ROTATE_HEADS, WRITE_ROWS, WRITE_INDEXER_C8)),
    ),
    cases.store_indexer_key,
    sees=("indexer_c8",),
)
PREPARE_INDEXER_QUERY = Operator(
    "prepare_indexer_query",
    _prepare_indexer_query,
    (
        Kernel(kernels.prepare_indexer_query, limits=[sixteen_bits, no_fp8]),
        Composition(composed.prepare_indexer_query, (ROPE, ROTATE_HEADS, QUANTISE_QUERY)),
    ),
    cases.prepare_indexer_query,
    sees=("indexer_c8",),
)
ROTATE_QUERY = Operator(
    "rotate_query",
    _rotate_query,
    (
        Kernel(kernels.rotate_query, limits=[sixteen_bits]),
        Composition(composed.rotate_query, (ROPE,)),
    ),
    cases.rotate_query,
)
PROJECT_HEADS = Operator(
    "project_heads",
    _project_heads,
    (Vendor(heads.in_one_launch, limits=[_head_limits]), Portable(heads.head_by_head)),
    cases.project_heads,
)
OPERATORS = STORE_LATENT, STORE_INDEXER_KEY, PREPARE_INDEXER_QUERY, ROTATE_QUERY, PROJECT_HEADS
