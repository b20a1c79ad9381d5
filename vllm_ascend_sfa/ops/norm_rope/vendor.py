"""The vendor's RMS norm and rotary embedding."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    return torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return torch.empty_like(x), torch.empty_like(x)
    normalised, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normalised, total


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    if interleaved:
        cos, sin = cos[:, None, None], sin[:, None, None]
        return torch.ops.npu.npu_interleave_rope(x.unsqueeze(2), cos, sin).squeeze(2)
    # Its batch axis must stay below 1000, so the tokens go on the sequence axis.
    cos, sin = cos[None, :, None], sin[None, :, None]
    return torch.ops.npu.npu_rotary_mul(x.unsqueeze(0), cos, sin, rotary_mode="half").squeeze(0)
