"""The vendor's expert routing and grouped matmul. Expert loads never leave the device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.shapes import Routing
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts

_SIGMOID = 1
_SUM_OF_BEST_TWO = 1
_ENDS, _COUNTS = 0, 1
_UNQUANTISED = -1
_ROW_OF_EACH_CHOICE = 0
_ONE_RESULT = 2
_GROUPS_OF_ROWS = 0
_BY_TOKEN_WITH_DROPS = 3

Stack = TypeVar("Stack")


def route_experts(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    if not logits.numel():
        weights = bias.new_empty(0, routing.top_k)
        return weights, weights.int()
    weights, experts, scores = torch.ops.npu.npu_moe_gating_top_k(
        logits.float(),
        routing.top_k,
        bias=bias,
        k_group=routing.top_groups,
        group_count=routing.num_groups,
        group_select_mode=_SUM_OF_BEST_TWO,
        norm_type=_SIGMOID,
        out_flag=not routing.renormalise,
    )
    # The operator always renormalises sigmoid weights.
    return (weights if routing.renormalise else scores.gather(1, experts.long())), experts


def run_experts(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    def project(rows: Tensor, stack: Tensor, counts: Tensor) -> Tensor:
        return grouped_matmul(rows, stack.mT, counts)

    return run_grouped(x, weights, experts, gate_up, down, down.shape[0], project)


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


def run_grouped(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate_up: Stack,
    down: Stack,
    num_experts: int,
    project: Callable[[Tensor, Stack, Tensor], Tensor],
) -> Tensor:
    """`project` multiplies rows, sorted by expert, by a stack, given each expert's row count."""
    if not x.numel():
        return torch.empty_like(x)
    # Negative ids are not allowed, so another rank's experts become one more, inactive expert.
    rows, choice_rows, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        experts.masked_fill(experts < 0, num_experts).contiguous(),
        active_num=experts.numel(),
        expert_num=num_experts + 1,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=_UNQUANTISED,
        active_expert_range=[0, num_experts],
        row_idx_type=_ROW_OF_EACH_CHOICE,
    )
    rows = torch.ops.npu.npu_swiglu(project(rows, gate_up, counts))
    rows = project(rows, down, counts)
    # Rows past the counts may hold NaN, which a zero weight would not hide. Unlike
    # npu_moe_token_unpermute, this operator skips the choices whose row is -1.
    return torch.ops.npu.npu_moe_finalize_routing(
        rows.unsqueeze(1),
        skip1=None,
        skip2=None,
        bias=None,
        scales=weights.to(x.dtype).contiguous(),
        expanded_src_to_dst_row=choice_rows,
        export_for_source_row=None,
        drop_pad_mode=_BY_TOKEN_WITH_DROPS,
    )


def grouped_matmul(
    rows: Tensor,
    weight: Tensor,
    counts: Tensor,
    scale: list[Tensor] | None = None,
    token_scale: list[Tensor] | None = None,
    bias: list[Tensor] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The operator takes a transposed view for weight [E, K, N] as it is, with no copy."""
    return torch.ops.npu.npu_grouped_matmul(
        [rows],
        [weight],
        bias=bias,
        scale=scale,
        per_token_scale=token_scale,
        output_dtype=output_dtype,
        group_list=counts,
        split_item=_ONE_RESULT,
        group_type=_GROUPS_OF_ROWS,
        # A list of one count is refused, but it equals the list of ends.
        group_list_type=_COUNTS if counts.shape[0] > 1 else _ENDS,
    )[0]
