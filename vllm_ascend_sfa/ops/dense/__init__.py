"""Latent attention to all keys, for queries that see no more than the top-k."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.attention import SPARSE_ATTENTION, SPARSE_ATTENTION_C8
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.dense import cases, kernels, portable, vendor
from vllm_ascend_sfa.ops.dense.runs import PAGE, DenseRun
from vllm_ascend_sfa.ops.limits import POWERS_OF_TWO, Limit, among, at_most, paged, sixteen_bits
from vllm_ascend_sfa.ops.operator import Kernel, Operator, Operators, Portable, Vendor
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.ops.workspace import workspace_bytes


def _copy_blocks(cache: Planes, blocks: Tensor, dtype: torch.dtype) -> None:
    """The latent and the rope of the main cache's `blocks` in `dtype`, as [pages, PAGE, width].

    No dense operator of the vendor's reads the 8-bit row, and all want pages that are not shared.
    """
    expect("blocks", blocks, len(blocks), dtype=torch.int32)
    if len(blocks) * cache[0].shape[1] % PAGE:
        raise ValueError(f"{len(blocks)} blocks of {cache[0].shape[1]} are not whole pages")


def _dense_attention(
    latent: Tensor, rope: Tensor, keys: Planes, runs: Sequence[DenseRun], scale: float, out: Tensor
) -> None:
    """Attend causally with the `runs` of latent [T, N, 512] and rope [T, N, 64] to `keys`.

    Only the runs' rows of out [T, N, 512] are written.
    """
    tokens, heads, _ = latent.shape
    expect("query rope", rope, tokens, heads, ROPE_WIDTH, dtype=latent.dtype)
    expect("key latent", keys[0], len(keys[1]), PAGE, LATENT_WIDTH, dtype=latent.dtype)
    expect("out", out, tokens, heads, LATENT_WIDTH, dtype=latent.dtype)


def _head_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    quantity, heads = "the head count of a rank", shapes.heads
    yield at_most(quantity, heads, 128) if chip == "950" else among(quantity, heads, POWERS_OF_TWO)


def _long_query_doubt(shapes: OperatorShapes) -> str:
    """Older versions of the vendor's document allow a request only 16 queries at this width."""
    return "long query"


def repays(ops: Operators) -> bool:
    """The vendor's sparse attention is still quicker than dense attention in plain torch."""
    sparse = ops.sources.get(SPARSE_ATTENTION.name) or ops.sources[SPARSE_ATTENTION_C8.name]
    return sparse == Portable.source or ops.sources[DENSE_ATTENTION.name] != Portable.source


COPY_BLOCKS = Operator(
    "copy_blocks",
    _copy_blocks,
    (
        Kernel(
            kernels.copy_blocks,
            meant_for=lambda shapes, chip: shapes.c8 == torch.int8,
            limits=[sixteen_bits, paged],
        ),
        Portable(portable.copy_blocks, workspace=workspace_bytes),
    ),
    cases.copy_blocks,
    sees=("main_c8",),
)
DENSE_ATTENTION = Operator(
    "dense_attention",
    _dense_attention,
    (
        Vendor(
            vendor.dense_attention,
            limits=[sixteen_bits, _head_limits],
            doubt=_long_query_doubt,
            workspace=workspace_bytes,
        ),
        Portable(portable.dense_attention, workspace=workspace_bytes),
    ),
    cases.dense_attention,
)
OPERATORS = COPY_BLOCKS, DENSE_ATTENTION
