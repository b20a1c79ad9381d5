"""What a norm hands to the projections that follow it."""

from typing import NamedTuple

from torch import Tensor

from vllm_ascend_sfa.ops.linear.operands import Int8Rows

Calibration = tuple[Tensor, Tensor]
"""A static projection's fp32 step and int32 zero point, each [1]."""


class Normed(NamedTuple):
    """The same rows [T, W] in either form, or in both."""

    floats: Tensor | None
    rounded: Int8Rows | None = None
