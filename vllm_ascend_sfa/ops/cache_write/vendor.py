"""Cache writes from stock operators. Every cache argument is a plane seen as flat rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import QUANT_TILE, movable
from vllm_ascend_sfa.ops.quantise import indexer_scale
from vllm_ascend_sfa.ops.vendor_quantise import quantise


def write_rows(rows: Sequence[Tensor], slots: Tensor, planes: Sequence[Tensor]) -> None:
    if not slots.numel():
        return
    # The scatter may put index -1 in front of the tensor, so skipped rows rewrite slot 0 with what
    # it already holds. They all carry the same bytes, so it does not matter which of them wins.
    slots = slots.unsqueeze(1)
    live = slots.clamp(1, planes[0].shape[0] - 1) == slots
    targets = slots * live
    for values, plane in zip(rows, planes, strict=True):
        torch.ops.npu.npu_scatter_nd_update_(plane, targets, torch.where(live, values, plane[:1]))


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    if not slots.numel():
        return
    values, scales = _quantise(latent.unflatten(1, (-1, QUANT_TILE)), cache.dtype)
    fields = values.flatten(1), rope.contiguous().view(torch.int8), scales.view(torch.int8)
    write_rows((torch.cat(fields, 1),), slots, (movable(cache),))


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    if not slots.numel():
        return
    values, scale = _quantise(key, key_cache.dtype)
    rows = values, indexer_scale(scale, key_cache.dtype).unsqueeze(1)
    write_rows(rows, slots, (movable(key_cache), scale_cache.unsqueeze(1)))


def _quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values of a non-finite row are undefined, so it gets a NaN scale."""
    values, scale = quantise(x, dtype)
    return movable(values), scale.nan_to_num_(nan=torch.nan, posinf=torch.nan)
