"""Matrix products that are fast in every dtype.

Most CPUs multiply bf16 and fp16 over a hundred times slower than fp32, so there the operands are
widened and the result is rounded once, as an NPU's fp32 accumulator would be.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _operand(x: Tensor) -> Tensor:
    return x.float() if x.is_cpu else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide_bias = None if bias is None else _operand(bias)
    return F.linear(_operand(x), _operand(weight), wide_bias).to(x.dtype)


def bmm(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(_operand(left), _operand(right)).to(left.dtype)
