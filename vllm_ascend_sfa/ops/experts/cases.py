"""Probe cases of the routing and the experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.cases import FP32_ERROR, HALF_ERROR, TOKENS, Inputs, ProbeCase
from vllm_ascend_sfa.ops.quantise import (
    quantise,
)
from vllm_ascend_sfa.ops.weights import Int8Experts, expert_scale_dtype, int4_experts

_REQUANTISED_ERROR = 2**-5  # a bf16 step in the first product can move an int8 step in the second
_PROBED_EXPERTS = 4


def route_experts(inputs: Inputs) -> list[ProbeCase]:
    logits = inputs.normal(TOKENS, inputs.shapes.num_experts).float()
    bias = inputs.normal(inputs.shapes.num_experts).float() / 4

    def weight_of_each_expert(returned: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
        weights, experts = (tensor.cpu() for tensor in returned)
        return (weights.new_zeros(logits.shape).scatter_(1, experts.long(), weights),)

    arguments = logits, bias, inputs.shapes.routing
    return [ProbeCase(arguments, (FP32_ERROR,), weight_of_each_expert)]


def run_experts(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    hidden, width, top_k = shapes.hidden_size, shapes.expert_width, shapes.routing.top_k
    count = min(shapes.local_experts, _PROBED_EXPERTS)
    ids = inputs.host_normal(TOKENS, 2 * max(count, top_k)).argsort()[:, :top_k].int()
    (experts,) = inputs.placed(ids.masked_fill(ids >= count, -1))
    weights = inputs.normal(TOKENS, top_k).float().softmax(1)
    gate_up = inputs.normal(count, 2 * width, hidden) * hidden**-0.5
    down = inputs.normal(count, hidden, width) * width**-0.5
    arguments = inputs.normal(TOKENS, hidden), weights, experts, gate_up, down
    return [ProbeCase(arguments, (HALF_ERROR,))]


def run_experts_w8a8(inputs: Inputs) -> list[ProbeCase]:
    *leading, gate_up, down = run_experts(inputs)[0].arguments
    dtype = expert_scale_dtype(inputs.shapes.dtype)
    stacks = [
        Int8Experts(values, scales.squeeze(2).to(dtype))
        for values, scales in map(quantise, (gate_up, down))
    ]
    return [ProbeCase((*leading, *stacks), (_REQUANTISED_ERROR,))]


def run_experts_w4a8(inputs: Inputs) -> list[ProbeCase]:
    *leading, gate_up, down = run_experts_w8a8(inputs)[0].arguments
    stacks = []
    for values, scales in (gate_up, down):
        even, odd = (values.mT.float() * (7 / 127)).round_().unflatten(2, (-1, 2)).unbind(3)
        packed = (16 * odd + even % 16).to(torch.int8).contiguous()
        stacks.append(int4_experts(packed, scales.float() * (127 / 7)))
    return [ProbeCase((*leading, *stacks), (_REQUANTISED_ERROR,))]
