"""Products of int8 activations and int8 weights."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import (
    sixteen_bits,
)
from vllm_ascend_sfa.ops.linear import cases, portable, vendor
from vllm_ascend_sfa.ops.operator import Operator, Portable, Vendor


def _expect_int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> None:
    _, inputs = x.shape
    expect("weight", weight, scales.shape[0], inputs, dtype=torch.int8)
    expect("scales", scales, weight.shape[0], dtype=torch.float32)


def _linear_w8a8(x: Tensor, weight: Tensor, scales: Tensor) -> None:
    """x [T, K] times int8 weight [N, K] and its scales [N], in the dtype of x.

    Each row of x is first rounded to int8, in steps of its largest magnitude over 127.
    """
    _expect_int8_linear(x, weight, scales)


def _linear_w8a8_static(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor,
    step: Tensor,
    zero_point: Tensor,
) -> None:
    """`(int8(x / step + zero_point) @ weight.T + bias) * scales`, where int8 saturates."""
    _expect_int8_linear(x, weight, scales)
    expect("bias", bias, weight.shape[0], dtype=torch.int32)
    expect("step", step, 1, dtype=torch.float32)
    expect("zero_point", zero_point, 1, dtype=torch.int32)


LINEAR_W8A8 = Operator(
    "linear_w8a8",
    _linear_w8a8,
    (Vendor(vendor.linear_w8a8, limits=[sixteen_bits]), Portable(portable.linear_w8a8)),
    cases.linear_w8a8,
    used=lambda shapes: "linear_w8a8" in shapes.weight_operators,
)
LINEAR_W8A8_STATIC = Operator(
    "linear_w8a8_static",
    _linear_w8a8_static,
    (
        Vendor(vendor.linear_w8a8_static, limits=[sixteen_bits]),
        Portable(portable.linear_w8a8_static),
    ),
    cases.linear_w8a8_static,
    used=lambda shapes: "linear_w8a8_static" in shapes.weight_operators,
)
OPERATORS = LINEAR_W8A8, LINEAR_W8A8_STATIC
