"""The vendor's quantisation, int8 product and SwiGLU. None of them takes an empty input."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.linear.operands import Int8Rows, Int8Weights

PER_TOKEN = 1
_FUSED_WIDTH_STEP = 64


def quantise_tokens(x: Tensor) -> Int8Rows:
    if not x.numel():
        return Int8Rows(x.to(torch.int8), x.new_empty(0, dtype=torch.float32))
    return Int8Rows(*torch.ops.npu.npu_dynamic_quant(x))


def quantise_static(x: Tensor, step: Tensor, zero_point: Tensor) -> Int8Rows:
    if not x.numel():
        return Int8Rows(x.to(torch.int8), None)
    # The multiplying mode takes the step's reciprocal, rounded to the 16 bits of x.
    steps = torch.ops.npu.npu_quantize(x, step, zero_point, torch.qint8, axis=1, div_mode=True)
    return Int8Rows(steps, None)


def linear_w8a8(rows: Int8Rows, weights: Int8Weights, dtype: torch.dtype) -> Tensor:
    return _product(rows, weights, None, dtype)


def linear_w8a8_static(
    rows: Int8Rows, weights: Int8Weights, bias: Tensor, dtype: torch.dtype
) -> Tensor:
    return _product(rows, weights, bias, dtype)


def _product(
    rows: Int8Rows, weights: Int8Weights, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if not rows.values.numel():
        return weights.scales.new_empty(0, len(weights.scales), dtype=dtype)
    return torch.ops.npu.npu_quant_matmul(
        rows.values, *weights, pertoken_scale=rows.scales, bias=bias, output_dtype=dtype
    )


def swiglu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(x) if x.numel() else x[:, : x.shape[1] // 2]


def swiglu_quantise(x: Tensor) -> Int8Rows:
    # A dense MLP and a shared expert differ in width, so this limit is not one of the model.
    if not x.numel() or x.shape[1] % _FUSED_WIDTH_STEP:
        return quantise_tokens(swiglu(x))
    return Int8Rows(
        *torch.ops.npu.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=PER_TOKEN)
    )
