"""Latent attention to picked rows of the main cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import (
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
)
from vllm_ascend_sfa.ops.attention import cases, portable, query, vendor
from vllm_ascend_sfa.ops.contract import expect, expect_batch
from vllm_ascend_sfa.ops.limits import (
    POWERS_OF_TWO,
    Limit,
    among,
    at_most,
    fp8_doubt,
    fp8_on_950,
    paged,
    sixteen_bits,
)
from vllm_ascend_sfa.ops.operator import Kernel, Operator, Portable, Vendor
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.ops.workspace import workspace_bytes


def expect_query(latent: Tensor, rope: Tensor, picks: Tensor) -> None:
    tokens, heads, _ = latent.shape
    expect("query latent", latent, tokens, heads, LATENT_WIDTH)
    expect("query rope", rope, tokens, heads, ROPE_WIDTH, dtype=latent.dtype)
    expect("picks", picks, tokens, picks.shape[1], dtype=torch.int32)


def _sparse_attention(
    latent: Tensor,
    rope: Tensor,
    cache: Planes,
    positions: Tensor,
    batch: PagedBatch,
    scale: float,
) -> None:
    """Attend with a query of latent [T, N, 512] and rope [T, N, 64] to `positions` [T, K].

    A row holds visible positions of its request, then -1. The cached latent is both key and
    value. Returns [T, N, 512] in the query's dtype, in which a row without picks, or past
    the last request, may hold anything.
    """
    expect_query(latent, rope, positions)
    expect_batch(batch)


def _partial_attention(
    latent: Tensor, rope: Tensor, cache: Planes, slots: Tensor, scale: float
) -> None:
    """Attend as above to the cache rows `slots` [T, K], valid ones first, for a later merge.

    Returns the output [T, N, 512] and the log-sum-exp [T, N] of the scaled logits, both fp32.
    A row with no slot gives zeros and minus infinity.
    """
    expect_query(latent, rope, slots)


def _part_query(packed: Tensor) -> None:
    """From H ranks' heads [H, T, N, 576] to a latent [T, H * N, 512] and rope [T, H * N, 64]."""
    expect("packed", packed, *packed.shape[:3], LATENT_WIDTH + ROPE_WIDTH)


def _head_limit(quantity: str, heads: int, chip: str, c8: bool) -> Limit:
    if chip != "950":
        return among(quantity, heads, POWERS_OF_TWO)
    if c8:
        return among(quantity, heads, sorted((*POWERS_OF_TWO, 48)))
    return at_most(quantity, heads, 128)


def _own_heads(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield _head_limit("the head count of a rank", shapes.heads, chip, c8=bool(shapes.c8))


def gathered_heads(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """Both kinds of cache end in the float operator."""
    heads = shapes.dcp_heads or shapes.heads
    yield _head_limit("the head count of a DCP group", heads, chip, c8=False)


def _paged_doubt(shapes: OperatorShapes) -> str | None:
    """A kernel on 950 has been reported to count the padding of a row that a window has cut."""
    return "window" if shapes.windowed else fp8_doubt(shapes)


def lse_doubt(shapes: OperatorShapes) -> str:
    """The vendor documents this output for training only."""
    return "log-sum-exp"


_PAGED = sixteen_bits, fp8_on_950, paged, _own_heads
_FLAT = sixteen_bits, fp8_on_950, gathered_heads
_PORTABLE_SPARSE = Portable(portable.sparse_attention, workspace=workspace_bytes)
_PORTABLE_PARTIAL = Portable(portable.partial_attention, workspace=workspace_bytes)

SPARSE_ATTENTION = Operator(
    "sparse_attention",
    _sparse_attention,
    (Vendor(vendor.sparse_attention, limits=_PAGED, doubt=_paged_doubt), _PORTABLE_SPARSE),
    cases.sparse_attention,
    used=lambda shapes: not shapes.main_c8,
    sees=("windowed",),
)
SPARSE_ATTENTION_C8 = Operator(
    "sparse_attention_c8",
    _sparse_attention,
    (Vendor(vendor.sparse_attention_c8, limits=_PAGED, doubt=_paged_doubt), _PORTABLE_SPARSE),
    cases.sparse_attention,
    used=lambda shapes: shapes.main_c8,
    sees=("main_c8", "windowed"),
)
PARTIAL_ATTENTION = Operator(
    "partial_attention",
    _partial_attention,
    (Vendor(vendor.partial_attention, limits=_FLAT, doubt=lse_doubt), _PORTABLE_PARTIAL),
    cases.partial_attention,
    used=lambda shapes: shapes.dcp_heads and not shapes.main_c8,
)
PARTIAL_ATTENTION_C8 = Operator(
    "partial_attention_c8",
    _partial_attention,
    (
        Vendor(
            vendor.partial_attention_c8, limits=_FLAT, doubt=lse_doubt, workspace=workspace_bytes
        ),
        _PORTABLE_PARTIAL,
    ),
    cases.partial_attention,
    used=lambda shapes: shapes.dcp_heads and shapes.main_c8,
    sees=("main_c8",),
)
PART_QUERY = Operator(
    "part_query",
    _part_query,
    (Kernel(query.part_query_in_one_launch, limits=[sixteen_bits]), Portable(query.part_query)),
    cases.part_query,
)
OPERATORS = (
    SPARSE_ATTENTION,
    SPARSE_ATTENTION_C8,
    PARTIAL_ATTENTION,
    PARTIAL_ATTENTION_C8,
    PART_QUERY,
)
