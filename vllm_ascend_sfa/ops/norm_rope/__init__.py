"""RMS norms and the rotary embedding."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    ROPE_WIDTH,
)
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import (
    sixteen_bits,
)
from vllm_ascend_sfa.ops.linear import (
    LINEAR_W8A8,
    LINEAR_W8A8_STATIC,
    QUANTISE_STATIC,
    QUANTISE_TOKENS,
)
from vllm_ascend_sfa.ops.norm_rope import cases, kernels, portable, vendor
from vllm_ascend_sfa.ops.norm_rope.operands import Calibration, Normed
from vllm_ascend_sfa.ops.operator import Composition, Kernel, Operator, Operators, Portable, Vendor


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> None:
    """`x / sqrt(mean(x^2) + epsilon) * weight` over the last axis."""
    expect("weight", weight, x.shape[-1], dtype=x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    """The norm of `x + residual`, and that sum."""
    expect("residual", residual, *x.shape, dtype=x.dtype)
    expect("weight", weight, x.shape[-1], dtype=x.dtype)


def _rms_norm_quantised(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, static: Calibration | None
) -> None:
    """The `Normed` of x [T, W] plus any residual, and that sum, which without one is x itself.

    Its int8 rows are made from its 16-bit ones, by `quantise_static` or else `quantise_tokens`.
    """
    expect("x", x, len(x), len(weight), dtype=weight.dtype)
    if residual is not None:
        expect("residual", residual, *x.shape, dtype=x.dtype)
    if static is not None:
        expect("step", static[0], 1, dtype=torch.float32)
        expect("zero_point", static[1], 1, dtype=torch.int32)


def _norm_then_quantise(
    ops: Operators,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    static: Calibration | None,
) -> tuple[Normed, Tensor]:
    if residual is None:
        normed, total = ops[RMS_NORM](x, weight, epsilon), x
    else:
        normed, total = ops[ADD_RMS_NORM](x, residual, weight, epsilon)
    rows = ops[QUANTISE_STATIC](normed, *static) if static else ops[QUANTISE_TOKENS](normed)
    return Normed(normed, rows), total


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    """Rotate x [T, N, 64] by tables [T, 64] that hold the 32 angles twice.

    Pairs are neighbours if `interleaved`, else 32 apart. In the result they are always 32
    apart, which is the order that the caches store.
    """
    expect("x", x, *x.shape[:2], ROPE_WIDTH)
    expect("cos", cos, x.shape[0], ROPE_WIDTH, dtype=x.dtype)
    expect("sin", sin, x.shape[0], ROPE_WIDTH, dtype=x.dtype)


RMS_NORM = Operator(
    "rms_norm", _rms_norm, (Vendor(vendor.rms_norm), Portable(portable.rms_norm)), cases.rms_norm
)
ADD_RMS_NORM = Operator(
    "add_rms_norm",
    _add_rms_norm,
    (Vendor(vendor.add_rms_norm), Portable(portable.add_rms_norm)),
    cases.add_rms_norm,
)
ROPE = Operator(
    "rope", _rope, (Vendor(vendor.rope, limits=[sixteen_bits]), Portable(portable.rope)), cases.rope
)
# No stock operator serves: those that round a norm's result do not also return it in 16 bits.
RMS_NORM_QUANTISED = Operator(
    "rms_norm_quantised",
    _rms_norm_quantised,
    (
        Kernel(kernels.rms_norm_quantised, limits=[sixteen_bits, kernels.width_limits]),
        Composition(
            _norm_then_quantise, (RMS_NORM, ADD_RMS_NORM, QUANTISE_STATIC, QUANTISE_TOKENS)
        ),
    ),
    cases.rms_norm_quantised,
    used=lambda shapes: LINEAR_W8A8.used(shapes) or LINEAR_W8A8_STATIC.used(shapes),
)
OPERATORS = RMS_NORM, ADD_RMS_NORM, RMS_NORM_QUANTISED, ROPE
