"""Quantised weights as the operators take them. N is outputs, K inputs and E experts."""

from typing import NamedTuple

import torch
from torch import Tensor

# The vendor's 4-bit product subtracts this from every int8 activation.
_ACTIVATION_SHIFT = 8


class Int8Experts(NamedTuple):
    values: Tensor  # int8 [E, N, K]
    scales: Tensor  # [E, N], in `expert_scale_dtype`


class Int4Experts(NamedTuple):
    values: Tensor  # int8 [E, K, N / 2]; an even output is the low half of its byte
    scales: Tensor  # int64 [E, 1, N], holding the bits of an fp32
    corrections: Tensor  # fp32 [E, N], which give back what the activations' shift takes


def expert_scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """The only type that the vendor's grouped matmul takes for a result of `dtype`."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def unpack_int4(packed: Tensor) -> Tensor:
    """fp32 [..., 2 * n] from bytes [..., n]. Arithmetic, because NPUs lack some bit shifts."""
    wide = packed.float()
    high = (wide / 16).floor_()
    low = wide.sub_(high, alpha=16)
    return torch.stack([low.sub_((low / 8).floor_(), alpha=16), high], -1).flatten(-2)


def int4_experts(packed: Tensor, scales: Tensor) -> Int4Experts:
    """From bytes [E, K, N / 2] and fp32 scales [E, N]."""
    corrections = _ACTIVATION_SHIFT * unpack_int4(packed).sum(1) * scales
    return Int4Experts(packed, scales.view(torch.int32).long().unsqueeze(1), corrections)


def scales_from_bits(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)
