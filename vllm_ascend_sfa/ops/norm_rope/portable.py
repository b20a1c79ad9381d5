"""RMS norm and rotary embedding, computed in fp32."""

import torch
from torch import Tensor


def _normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    inverse_rms = x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (x * inverse_rms).mul_(weight).to(weight.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalise(x.float(), weight, epsilon)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x.float() + residual
    return _normalise(total, weight, epsilon), total.to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    wide = x.float()
    first, second = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.split(half, -1)
    cos, sin = cos[:, None, :half].float(), sin[:, None, :half].float()
    halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat(halves, -1).to(x.dtype)
