"""Routing, and the routed experts in each weight format."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.experts import cases, portable, vendor
from vllm_ascend_sfa.ops.limits import (
    Limit,
    among,
    at_most,
    sixteen_bits,
)
from vllm_ascend_sfa.ops.operator import Operator, Portable, Vendor
from vllm_ascend_sfa.ops.shapes import OperatorShapes, Routing
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts, expert_scale_dtype


def _route_experts(logits: Tensor, bias: Tensor, routing: Routing) -> None:
    """Turn logits [T, E] into fp32 weights and int32 expert ids, both [T, top_k].

    Experts are ranked by `sigmoid(logit) + bias`, and groups by the sum of their best two.
    The weights leave the bias out.
    """
    expect("bias", bias, logits.shape[1], dtype=torch.float32)


def _run_experts(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
) -> None:
    """The weighted sum of the SwiGLU `experts` [T, top_k] of each row of x [T, H].

    gate_up is [E, 2 * I, H] and down is [E, H, I]. Id -1 is another rank's expert and adds 0.
    """
    num_experts, hidden, inner = down.shape
    expect("x", x, experts.shape[0], hidden, dtype=down.dtype)
    expect("experts", experts, *weights.shape, dtype=torch.int32)
    expect("gate_up", gate_up, num_experts, 2 * inner, hidden, dtype=down.dtype)


def _run_experts_w8a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int8Experts, down: Int8Experts
) -> None:
    """As `run_experts`, with each product as in `linear_w8a8`."""
    num_experts, hidden, inner = down.values.shape
    expect("x", x, experts.shape[0], hidden)
    expect("experts", experts, *weights.shape, dtype=torch.int32)
    for stack, outputs, inputs in ((gate_up, 2 * inner, hidden), (down, hidden, inner)):
        expect("values", stack.values, num_experts, outputs, inputs, dtype=torch.int8)
        expect("scales", stack.scales, num_experts, outputs, dtype=expert_scale_dtype(x.dtype))


def _run_experts_w4a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int4Experts, down: Int4Experts
) -> None:
    """As `run_experts_w8a8`, with packed 4-bit weights."""
    (num_experts, inner, _), hidden = down.values.shape, x.shape[1]
    expect("x", x, experts.shape[0], hidden)
    expect("experts", experts, *weights.shape, dtype=torch.int32)
    for stack, outputs, inputs in ((gate_up, 2 * inner, hidden), (down, hidden, inner)):
        expect("values", stack.values, num_experts, inputs, outputs // 2, dtype=torch.int8)
        expect("scales", stack.scales, num_experts, 1, outputs, dtype=torch.int64)
        expect("corrections", stack.corrections, num_experts, outputs, dtype=torch.float32)


def _routing_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    routing = shapes.routing
    group, left_over = divmod(shapes.num_experts, routing.num_groups)
    size = shapes.num_experts / routing.num_groups
    yield Limit("an expert group's size", f"{size:g}", group > 2 and not left_over, "3, 4, 5, ...")
    padded = -(-group // 32) * 32 * routing.num_groups
    yield at_most("the expert count with each group padded to 32", padded, 2048)
    yield at_most("num_experts_per_tok", routing.top_k, group * routing.top_groups)


def _int4_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    """Each size is the inner dimension of one of an expert's two products."""
    sizes, allowed = range(64, 18433, 64), "multiples of 64 up to 18432"
    yield among("the hidden size", shapes.hidden_size, sizes, allowed)
    yield among("the expert width", shapes.expert_width, sizes, allowed)


def _size_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield at_most("the expert count of a rank", shapes.local_experts, 1024)
    yield at_most("the hidden size", shapes.hidden_size, 65535)
    yield at_most("the expert width", shapes.expert_width, 65535)


def _int4_doubt(shapes: OperatorShapes) -> str:
    """The vendor documents 4-bit weights only with a scale for every 256 inputs."""
    return "per-channel scale"


ROUTE_EXPERTS = Operator(
    "route_experts",
    _route_experts,
    (Vendor(vendor.route_experts, limits=[_routing_limits]), Portable(portable.route_experts)),
    cases.route_experts,
)
RUN_EXPERTS = Operator(
    "run_experts",
    _run_experts,
    (Vendor(vendor.run_experts, limits=[_size_limits]), Portable(portable.run_experts)),
    cases.run_experts,
    used=lambda shapes: "run_experts" in shapes.weight_operators,
)
RUN_EXPERTS_W8A8 = Operator(
    "run_experts_w8a8",
    _run_experts_w8a8,
    (
        Vendor(vendor.run_experts_w8a8, limits=[sixteen_bits, _size_limits]),
        Portable(portable.run_experts_w8a8),
    ),
    cases.run_experts_w8a8,
    used=lambda shapes: "run_experts_w8a8" in shapes.weight_operators,
)
RUN_EXPERTS_W4A8 = Operator(
    "run_experts_w4a8",
    _run_experts_w4a8,
    (
        Vendor(
            vendor.run_experts_w4a8,
            limits=[sixteen_bits, _size_limits, _int4_limits],
            doubt=_int4_doubt,
        ),
        Portable(portable.run_experts_w4a8),
    ),
    cases.run_experts_w4a8,
    used=lambda shapes: "run_experts_w4a8" in shapes.weight_operators,
)
OPERATORS = ROUTE_EXPERTS, RUN_EXPERTS, RUN_EXPERTS_W8A8, RUN_EXPERTS_W4A8
