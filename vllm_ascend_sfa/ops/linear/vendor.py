"""The vendor's quantised matmul. It reads the weights where they lie."""

import torch
from torch import Tensor


def linear_w8a8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    if not x.numel():
        return x.new_empty(0, weight.shape[0])
    steps, token_scales = torch.ops.npu.npu_dynamic_quant(x)
    return torch.ops.npu.npu_quant_matmul(
        steps, weight.mT, scales, pertoken_scale=token_scales, output_dtype=x.dtype
    )


def linear_w8a8_static(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, step: Tensor, zero_point: Tensor
) -> Tensor:
    if not x.numel():
        return x.new_empty(0, weight.shape[0])
    # The multiplying mode takes the step's reciprocal, rounded to the 16 bits of x.
    steps = torch.ops.npu.npu_quantize(x, step, zero_point, torch.qint8, axis=1, div_mode=True)
    return torch.ops.npu.npu_quant_matmul(steps, weight.mT, scales, bias=bias, output_dtype=x.dtype)
