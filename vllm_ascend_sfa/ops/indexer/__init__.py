"""The lightning indexer's choice of positions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    ROPE_WIDTH,
    Planes,
)
from vllm_ascend_sfa.ops.contract import expect, expect_batch
from vllm_ascend_sfa.ops.indexer import cases, portable, rotation, vendor
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.limits import (
    Limit,
    among,
    at_most,
    fp8_doubt,
    fp8_on_950,
    paged,
    sixteen_bits,
)
from vllm_ascend_sfa.ops.norm_rope import ROPE
from vllm_ascend_sfa.ops.operator import Composition, Operator, Portable, Vendor
from vllm_ascend_sfa.ops.quantise import is_c8
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.ops.workspace import workspace_bytes


def _select_topk(
    query: IndexerQuery,
    cache: Planes,
    batch: PagedBatch,
    out: Tensor,
    runs: Sequence[QueryRun],
    context_bounds: Sequence[int],
    window: int | None = None,
    settled: Tensor | None = None,
) -> None:
    """Fill out [T, K] with each query's best visible positions, in any order, then -1.

    Key j scores `sum over n of weights[t, n] * relu(values[t, n] . key[j])`, both with their
    scales. A row that belongs to no request may be left with any values. With a `window`, only
    that many positions are visible, the query's own included.

    `runs` repeats the batch's query lengths on the host, and `context_bounds` gives for each
    run at least its longest key length.

    `settled` [T, K] has the picks of the queries whose request has no keys, and -1 for all others.
    """
    tokens, heads, _ = query.values.shape
    expect("query", query.values, tokens, heads, INDEXER_WIDTH)
    expect("weights", query.weights, tokens, heads)
    if query.scales is not None:
        expect("query", query.values, tokens, heads, INDEXER_WIDTH, dtype=cache[0].dtype)
    elif is_c8(cache):
        raise ValueError("the query of an 8-bit cache must be quantised")
    expect("out", out, tokens, out.shape[1], dtype=torch.int32)
    expect_batch(batch)


def _quantise_query(query: Tensor, weights: Tensor, c8: torch.dtype) -> None:
    """The `IndexerQuery` for a cache of type `c8`: each head is quantised as a key is."""
    expect("query", query, *weights.shape, INDEXER_WIDTH)


def _rotate_heads(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, spread: bool) -> None:
    """x [T, N, 128], which it may overwrite, with the first 64 of each head turned as by `rope`.

    With `spread`, each head is then multiplied by `hadamard`, and the result has 16 bits.
    """
    expect("x", x, *x.shape[:2], INDEXER_WIDTH)
    expect("cos", cos, len(x), ROPE_WIDTH, dtype=x.dtype)
    expect("sin", sin, len(x), ROPE_WIDTH, dtype=x.dtype)


def _limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield Limit("the attention window", "set", not shapes.windowed, "whole contexts only")
    if chip == "950":
        yield among("index_n_heads", shapes.indexer_heads, (8, 16, 24, 32, 64))
    else:
        yield at_most("index_n_heads", shapes.indexer_heads, 64)
    if shapes.c8:
        yield at_most("index_topk", shapes.top_k, 2048)
    elif shapes.top_k > 2048:
        allowed = "at most 2048, or multiples of 1024 up to 8192"
        yield among("index_topk", shapes.top_k, range(3072, 8193, 1024), allowed)


_LIMITS = sixteen_bits, fp8_on_950, paged, _limits
_PORTABLE = Portable(portable.select_topk, workspace=workspace_bytes, reads_host_bounds=True)

SELECT_TOPK = Operator(
    "select_topk",
    _select_topk,
    (
        Vendor(
            vendor.select_topk,
            meant_for=lambda shapes, chip: chip != "950",
            limits=_LIMITS,
            workspace=workspace_bytes,
        ),
        Vendor(
            vendor.select_topk_with_narrow_weights,
            meant_for=lambda shapes, chip: chip == "950",
            limits=_LIMITS,
            workspace=workspace_bytes,
        ),
        _PORTABLE,
    ),
    cases.select_topk,
    used=lambda shapes: not shapes.indexer_c8,
    sees=("windowed",),
)
SELECT_TOPK_C8 = Operator(
    "select_topk_c8",
    _select_topk,
    (
        Vendor(vendor.select_topk_c8, limits=_LIMITS, doubt=fp8_doubt, workspace=workspace_bytes),
        _PORTABLE,
    ),
    cases.select_topk,
    used=lambda shapes: shapes.indexer_c8,
    sees=("indexer_c8", "windowed"),
)
QUANTISE_QUERY = Operator(
    "quantise_indexer_query",
    _quantise_query,
    (
        Vendor(vendor.quantise_query, limits=[sixteen_bits, fp8_on_950], doubt=fp8_doubt),
        Portable(portable.quantise_query),
    ),
    cases.quantise_query,
    used=lambda shapes: shapes.indexer_c8,
    sees=("indexer_c8",),
)
ROTATE_HEADS = Operator(
    "rotate_indexer_heads",
    _rotate_heads,
    (
        Vendor(rotation.as_whole_heads, limits=[sixteen_bits]),
        Composition(rotation.composed, (ROPE,)),
    ),
    cases.rotate_heads,
)
OPERATORS = SELECT_TOPK, SELECT_TOPK_C8, QUANTISE_QUERY, ROTATE_HEADS
