"""Products of int8 activations and int8 weights, and the activation between an MLP's two."""

from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import sixteen_bits
from vllm_ascend_sfa.ops.linear import cases, portable, vendor
from vllm_ascend_sfa.ops.linear.operands import Int8Rows, Int8Weights, in_nz, in_rows
from vllm_ascend_sfa.ops.operator import (
    Candidate,
    Composition,
    Operator,
    Operators,
    Portable,
    Vendor,
)
from vllm_ascend_sfa.ops.shapes import OperatorShapes

P = ParamSpec("P")


def for_weights(name: str) -> Callable[[OperatorShapes], bool]:
    """The `used` of an operator that only some weight formats call."""
    return lambda shapes: name in shapes.weight_operators


def int8_in_nz(shapes: OperatorShapes, chip: str) -> bool:
    """The vendor documents int8 weights in NZ only for A2 and A3."""
    return shapes.weight_nz_mode >= 1 and chip != "950"


def expect_token_scales(rows: Int8Rows) -> None:
    if rows.scales is None:
        raise ValueError("rows must have a scale for each token")
    expect("rows.scales", rows.scales, len(rows.values), dtype=torch.float32)


def _quantise_tokens(x: Tensor) -> None:
    """Round each row of x [T, K] to int8, in steps of its largest magnitude over 127."""
    expect("x", x, len(x), x.shape[-1])


def _quantise_static(x: Tensor, step: Tensor, zero_point: Tensor) -> None:
    """`int8(x / step + zero_point)`, which saturates."""
    expect("step", step, 1, dtype=torch.float32)
    expect("zero_point", zero_point, 1, dtype=torch.int32)


def _expect_product(rows: Int8Rows, weights: Int8Weights) -> None:
    inputs, outputs = weights.values.shape
    expect("rows", rows.values, len(rows.values), inputs, dtype=torch.int8)
    expect("weights", weights.values, inputs, outputs, dtype=torch.int8)
    expect("weights.scales", weights.scales, outputs, dtype=torch.float32)


def _linear_w8a8(rows: Int8Rows, weights: Int8Weights, dtype: torch.dtype) -> None:
    """`rows @ weights`, times the scales of both."""
    _expect_product(rows, weights)
    expect_token_scales(rows)


def _linear_w8a8_static(
    rows: Int8Rows, weights: Int8Weights, bias: Tensor, dtype: torch.dtype
) -> None:
    """`(rows @ weights + bias) * weights.scales`. Those scales include the rows' step."""
    _expect_product(rows, weights)
    expect("bias", bias, *weights.scales.shape, dtype=torch.int32)
    if rows.scales is not None:
        raise ValueError("rows must be rounded with the layer's own step and zero point")


def _swiglu(x: Tensor) -> None:
    """`silu(x[:, :I]) * x[:, I:]` of x [T, 2 * I]."""
    expect("x", x, len(x), x.shape[-1] // 2 * 2)


def _swiglu_quantise(x: Tensor) -> None:
    """`quantise_tokens(swiglu(x))`."""
    _swiglu(x)


def _swiglu_then_quantise(ops: Operators, x: Tensor) -> Int8Rows:
    return ops[QUANTISE_TOKENS](ops[SWIGLU](x))


def _in_either_layout(run: Callable[P, Tensor]) -> tuple[Candidate[P, Tensor], ...]:
    return (
        Vendor(run, meant_for=int8_in_nz, limits=[sixteen_bits], prepare=in_nz),
        Vendor(
            run,
            meant_for=lambda shapes, chip: not int8_in_nz(shapes, chip),
            limits=[sixteen_bits],
            prepare=in_rows,
        ),
    )


def _ungrouped_doubt(shapes: OperatorShapes) -> str:
    """torch_npu's page lets `group_index` be absent and x be fp16. CANN's does not, before 950."""
    return "ungrouped SwiGLU"


QUANTISE_TOKENS = Operator(
    "quantise_tokens",
    _quantise_tokens,
    (Vendor(vendor.quantise_tokens, limits=[sixteen_bits]), Portable(portable.quantise_tokens)),
    cases.quantise_tokens,
    used=for_weights("quantise_tokens"),
)
QUANTISE_STATIC = Operator(
    "quantise_static",
    _quantise_static,
    (Vendor(vendor.quantise_static, limits=[sixteen_bits]), Portable(portable.quantise_static)),
    cases.quantise_static,
    used=for_weights("quantise_static"),
)
LINEAR_W8A8 = Operator(
    "linear_w8a8",
    _linear_w8a8,
    (*_in_either_layout(vendor.linear_w8a8), Portable(portable.linear_w8a8)),
    cases.linear_w8a8,
    used=for_weights("linear_w8a8"),
)
LINEAR_W8A8_STATIC = Operator(
    "linear_w8a8_static",
    _linear_w8a8_static,
    (*_in_either_layout(vendor.linear_w8a8_static), Portable(portable.linear_w8a8_static)),
    cases.linear_w8a8_static,
    used=for_weights("linear_w8a8_static"),
)
SWIGLU = Operator(
    "swiglu", _swiglu, (Vendor(vendor.swiglu), Portable(portable.swiglu)), cases.swiglu
)
SWIGLU_QUANTISE = Operator(
    "swiglu_quantise",
    _swiglu_quantise,
    (
        Vendor(vendor.swiglu_quantise, limits=[sixteen_bits], doubt=_ungrouped_doubt),
        Composition(_swiglu_then_quantise, parts=[SWIGLU, QUANTISE_TOKENS]),
    ),
    cases.swiglu_quantise,
    used=for_weights("swiglu_quantise"),
)
OPERATORS = (
    QUANTISE_TOKENS,
    QUANTISE_STATIC,
    LINEAR_W8A8,
    LINEAR_W8A8_STATIC,
    SWIGLU,
    SWIGLU_QUANTISE,
)
