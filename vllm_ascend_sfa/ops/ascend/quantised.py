"""The vendor's quantised and grouped matmuls. They read the weights where they lie."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.ascend.moe import grouped_matmul, run_grouped
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts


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


def run_experts_w8a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int8Experts, down: Int8Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int8Experts, counts: Tensor) -> Tensor:
        return _per_token_product(rows, stack.values.mT, stack.scales, None, counts)

    return run_grouped(x, weights, experts, gate_up, down, down.values.shape[0], project)


def run_experts_w4a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int4Experts, down: Int4Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int4Experts, counts: Tensor) -> Tensor:
        # torch has no 4-bit type, so the operator takes an int32 for eight values.
        values = stack.values.view(torch.int32)
        return _per_token_product(rows, values, stack.scales, [stack.corrections], counts)

    return run_grouped(x, weights, experts, gate_up, down, down.values.shape[0], project)


def _per_token_product(
    rows: Tensor, weight: Tensor, scales: Tensor, bias: list[Tensor] | None, counts: Tensor
) -> Tensor:
    steps, token_scales = torch.ops.npu.npu_dynamic_quant(rows)
    return grouped_matmul(steps, weight, counts, [scales], [token_scales], bias, rows.dtype)
