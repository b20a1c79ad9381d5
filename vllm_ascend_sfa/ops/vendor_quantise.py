"""The vendor's quantisation of cache rows and indexer queries."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import FP8, movable


def quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """8-bit values, and an fp32 scale for each row of x, without its last axis."""
    values, scale = torch.ops.npu.npu_dynamic_quant(x, dst_type=dtype if dtype == FP8 else None)
    if dtype == FP8:
        # A zero row's values are undefined. Its zero scale hides any int8, but not fp8's NaN.
        movable(values).masked_fill_((scale == 0).unsqueeze(-1), 0)
    return values, scale
