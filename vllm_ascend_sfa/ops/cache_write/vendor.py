"""Cache writes from stock operators. Every cache argument is a plane seen as flat rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import QUANT_TILE, movable
from vllm_ascend_sfa.ops.per_step import once
from vllm_ascend_sfa.ops.quantise import indexer_scale
from vllm_ascend_sfa.ops.vendor_quantise import quantise


def slots_inside(slots: Tensor, capacity: int, dtype: torch.dtype) -> Tensor:
    """Slot 0 in place of each skipped one. A stock operator may write -1 in front of the cache."""

    def redirect() -> Tensor:
        return (slots * (slots.clamp(0, capacity - 1) == slots)).to(dtype)

    return once(f"{dtype} slots below {capacity}", slots, redirect)


def write_rows(rows: Sequence[Tensor], slots: Tensor, planes: Sequence[Tensor]) -> None:
    if not slots.numel():
        return
    targets = slots_inside(slots, len(planes[0]), slots.dtype).unsqueeze(1)
    for values, plane in zip(rows, planes, strict=True):
        torch.ops.npu.npu_scatter_nd_update_(plane, targets, values)


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    if not slots.numel():
        return
    # The scale of a tile that is not finite is not finite either, so the fault stays visible.
    values, scales = quantise(latent.unflatten(1, (-1, QUANT_TILE)), cache.dtype)
    fields = movable(values).flatten(1), rope.contiguous().view(torch.int8), scales.view(torch.int8)
    write_rows((torch.cat(fields, 1),), slots, (movable(cache),))


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    if not slots.numel():
        return
    values, scale = quantise(key, key_cache.dtype)
    # An infinite scale would saturate, and so hide that the row's values are undefined.
    scale.nan_to_num_(nan=torch.nan, posinf=torch.nan)
    rows = movable(values), indexer_scale(scale, key_cache.dtype).unsqueeze(1)
    write_rows(rows, slots, (movable(key_cache), scale_cache.unsqueeze(1)))
