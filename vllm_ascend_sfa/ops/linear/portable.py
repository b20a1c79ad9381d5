"""Products of int8 activations with int8 weights, as exact as an integer unit's."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.quantise import quantise

# fp32 holds integers up to 2**24, which is this many products of two int8 values.
_EXACT_DEPTH = 1024


def linear_w8a8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return per_token_product(x, weight.mT, scales)


def linear_w8a8_static(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, step: Tensor, zero_point: Tensor
) -> Tensor:
    steps = (x.float() / step).add_(zero_point).round_().clamp_(-128, 127)
    return ((_integer_product(steps, weight.mT) + bias) * scales).to(x.dtype)


def per_token_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    steps, token_scales = quantise(x)
    return (_integer_product(steps, weight).float() * scales).mul_(token_scales).to(x.dtype)


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """int32 [..., M, N] from [..., M, K] and [..., K, N]. torch's integer products are slow."""
    slices = zip(left.split(_EXACT_DEPTH, -1), right.split(_EXACT_DEPTH, -2), strict=True)
    products = (torch.matmul(rows.float(), columns.float()).int() for rows, columns in slices)
    total = next(products)
    for product in products:
        total += product
    return total
