"""Products of int8 activations with int8 or 4-bit weights, as exact as an integer unit's."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.portable.moe import run_in_tiles
from vllm_ascend_sfa.ops.quantise import quantise
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts, scales_from_bits, unpack_int4

# fp32 holds integers up to 2**24, which is this many products of two int8 values.
_EXACT_DEPTH = 1024


def linear_w8a8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return _per_token_product(x, weight.mT, scales)


def linear_w8a8_static(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, step: Tensor, zero_point: Tensor
) -> Tensor:
    steps = (x.float() / step).add_(zero_point).round_().clamp_(-128, 127)
    return ((_integer_product(steps, weight.mT) + bias) * scales).to(x.dtype)


def run_experts_w8a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int8Experts, down: Int8Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int8Experts, chosen: Tensor) -> Tensor:
        values, scales = (each.index_select(0, chosen) for each in stack)
        return _per_token_product(rows, values.mT, scales.unsqueeze(1))

    return run_in_tiles(x, weights, experts, gate_up, down, gate_up.values.shape, project)


def run_experts_w4a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int4Experts, down: Int4Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int4Experts, chosen: Tensor) -> Tensor:
        values = unpack_int4(stack.values.index_select(0, chosen))
        scales = scales_from_bits(stack.scales.index_select(0, chosen))
        return _per_token_product(rows, values, scales)

    shape = (*gate_up.corrections.shape, x.shape[1])
    return run_in_tiles(x, weights, experts, gate_up, down, shape, project)


def _per_token_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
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
