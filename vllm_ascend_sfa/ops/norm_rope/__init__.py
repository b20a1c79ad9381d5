"""RMS norms and the rotary embedding."""

from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    ROPE_WIDTH,
)
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import (
    sixteen_bits,
)
from vllm_ascend_sfa.ops.norm_rope import cases, portable, vendor
from vllm_ascend_sfa.ops.operator import Operator, Portable, Vendor


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> None:
    """`x / sqrt(mean(x^2) + epsilon) * weight` over the last axis."""
    expect("weight", weight, x.shape[-1], dtype=x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    """The norm of `x + residual`, and that sum."""
    expect("residual", residual, *x.shape, dtype=x.dtype)
    expect("weight", weight, x.shape[-1], dtype=x.dtype)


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
OPERATORS = RMS_NORM, ADD_RMS_NORM, ROPE
