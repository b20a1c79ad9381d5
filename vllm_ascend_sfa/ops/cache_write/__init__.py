"""Storing rows in a cache, at distinct slots.

A row whose slot is -1, or otherwise outside the cache, is skipped. Slot 0 lies in vLLM's null block
and is never a live token's, so a candidate may leave any mixture of the skipped rows there.
"""

from collections.abc import Sequence

from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    Planes,
    half_dtype,
)
from vllm_ascend_sfa.ops.cache_write import cases, kernels, portable, vendor
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import (
    fp8_doubt,
    fp8_on_950,
    no_fp8,
    sixteen_bits,
)
from vllm_ascend_sfa.ops.operator import Kernel, Operator, Operators, Portable, Vendor
from vllm_ascend_sfa.ops.quantise import (
    is_c8,
)


def _write_rows(rows: Sequence[Tensor], slots: Tensor, planes: Sequence[Tensor]) -> None:
    """Store each of `rows` [T, W] in its plane [slots, W]."""
    for values, plane in zip(rows, planes, strict=True):
        expect("rows", values, slots.shape[0], plane.shape[1])


def _write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Quantise latent [T, 512], and store it with the 16-bit rope [T, 64] in cache [slots, 656]."""
    expect("latent", latent, slots.shape[0], LATENT_WIDTH)
    expect("rope", rope, slots.shape[0], ROPE_WIDTH, dtype=half_dtype(latent.dtype))


def _write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    """Quantise key [T, 128], which is already Hadamard-rotated, and store it and its scale."""
    expect("key", key, slots.shape[0], INDEXER_WIDTH)


WRITE_ROWS = Operator(
    "write_rows",
    _write_rows,
    (Vendor(vendor.write_rows), Portable(portable.write_rows)),
    cases.write_rows,
    used=lambda shapes: not (shapes.main_c8 and shapes.indexer_c8),
)
WRITE_MAIN_C8 = Operator(
    "write_main_c8",
    _write_main_c8,
    (
        Kernel(kernels.write_main_c8, limits=[sixteen_bits, no_fp8]),
        Vendor(vendor.write_main_c8, limits=[sixteen_bits, fp8_on_950], doubt=fp8_doubt),
        Portable(portable.write_main_c8),
    ),
    cases.write_main,
    used=lambda shapes: shapes.main_c8,
    sees=("main_c8",),
)
WRITE_INDEXER_C8 = Operator(
    "write_indexer_c8",
    _write_indexer_c8,
    (
        Kernel(kernels.write_indexer_c8, limits=[sixteen_bits, no_fp8]),
        Vendor(vendor.write_indexer_c8, limits=[sixteen_bits, fp8_on_950], doubt=fp8_doubt),
        Portable(portable.write_indexer_c8),
    ),
    cases.write_indexer,
    used=lambda shapes: shapes.indexer_c8,
    sees=("indexer_c8",),
)
OPERATORS = WRITE_ROWS, WRITE_MAIN_C8, WRITE_INDEXER_C8


def write_main(ops: Operators, latent: Tensor, rope: Tensor, slots: Tensor, cache: Planes) -> None:
    """Store latent [T, 512] and rope [T, 64] in the cache's format."""
    planes = [plane.flatten(0, 1) for plane in cache]
    if is_c8(cache):
        ops[WRITE_MAIN_C8](latent, rope.to(half_dtype(rope.dtype)), slots, planes[0])
    else:
        ops[WRITE_ROWS]((latent, rope), slots, planes)


def write_indexer(ops: Operators, key: Tensor, slots: Tensor, cache: Planes) -> None:
    """Store key [T, 128] in the cache's format."""
    keys = cache[0].flatten(0, 1)
    if is_c8(cache):
        ops[WRITE_INDEXER_C8](key, slots, keys, cache[1].view(-1))
    else:
        ops[WRITE_ROWS]((key,), slots, (keys,))
