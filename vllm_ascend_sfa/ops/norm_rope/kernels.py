"""The norm with its int8 rounding as one AscendC kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.limits import Limit, among
from vllm_ascend_sfa.ops.linear.operands import Int8Rows
from vllm_ascend_sfa.ops.norm_rope.operands import Calibration, Normed
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def width_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    for name, width in (("hidden_size", shapes.hidden_size), ("q_lora_rank", shapes.query_rank)):
        yield among(name, width, range(64, 8193, 64), "multiples of 64 up to 8192")


def rms_norm_quantised(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, static: Calibration | None
) -> tuple[Normed, Tensor]:
    total = None if residual is None else x.new_empty(x.shape)
    normed, values = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int8)
    scales = None if static else x.new_empty(len(x), dtype=torch.float32)
    torch.ops.ascend_sfa.rms_norm_quantised(
        x, residual, weight, *(static or (None, None)), total, normed, values, scales, epsilon
    )
    return Normed(normed, Int8Rows(values, scales)), x if total is None else total
