"""Products of int8 activations and weights, as exact as an integer unit's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.ops.linear.operands import Int8Rows, Int8Weights
from vllm_ascend_sfa.ops.quantise import quantise

# fp32 holds integers up to 2**24, which is this many products of two int8 values.
_EXACT_DEPTH = 1024


def quantise_tokens(x: Tensor) -> Int8Rows:
    values, scales = quantise(x)
    return Int8Rows(values, scales.squeeze(-1))


def quantise_static(x: Tensor, step: Tensor, zero_point: Tensor) -> Int8Rows:
    steps = (x.float() / step).add_(zero_point).round_().clamp_(-128, 127)
    return Int8Rows(steps.to(torch.int8), None)


def linear_w8a8(rows: Int8Rows, weights: Int8Weights, dtype: torch.dtype) -> Tensor:
    """Also for a batch of each."""
    assert rows.scales is not None
    product = _integer_product(rows.values, weights.values).float()
    return product.mul_(weights.scales.unsqueeze(-2)).mul_(rows.scales.unsqueeze(-1)).to(dtype)


def linear_w8a8_static(
    rows: Int8Rows, weights: Int8Weights, bias: Tensor, dtype: torch.dtype
) -> Tensor:
    return ((_integer_product(rows.values, weights.values) + bias) * weights.scales).to(dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """int32 [..., M, N] from [..., M, K] and [..., K, N]. torch's integer products are slow."""
    slices = zip(left.split(_EXACT_DEPTH, -1), right.split(_EXACT_DEPTH, -2), strict=True)
    products = (torch.matmul(rows.float(), columns.float()).int() for rows, columns in slices)
    total = next(products)
    for product in products:
        total += product
    return total
