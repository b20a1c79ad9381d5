"""Probe cases of the quantised products and of SwiGLU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.cases import (
    HALF_ERROR,
    LARGEST_STEP,
    TOKENS,
    Inputs,
    ProbeCase,
    host_ints,
)
from vllm_ascend_sfa.ops.linear import portable
from vllm_ascend_sfa.ops.linear.operands import Int8Rows, Int8Weights

_OUTPUTS = 512
_ONE_STEP = LARGEST_STEP[torch.int8]


def quantise_tokens(inputs: Inputs) -> list[ProbeCase]:
    x = inputs.strided(TOKENS, inputs.shapes.hidden_size)
    return [ProbeCase((x,), (_ONE_STEP,), _dequantised)]


def quantise_static(inputs: Inputs) -> list[ProbeCase]:
    x = inputs.strided(TOKENS, inputs.shapes.hidden_size)
    step = torch.tensor([0.017], dtype=torch.float32, device="cpu")  # the largest inputs saturate
    calibration = inputs.placed(step, host_ints([-21]))
    return [ProbeCase((x, *calibration), (_ONE_STEP,), lambda rows: (rows.values,))]


def linear_w8a8(inputs: Inputs) -> list[ProbeCase]:
    hidden = inputs.shapes.hidden_size
    arguments = int8_rows(inputs, hidden), int8_weights(inputs, _OUTPUTS, hidden)
    return [ProbeCase((*arguments, inputs.shapes.dtype), (HALF_ERROR,), weights=(1,))]


def linear_w8a8_static(inputs: Inputs) -> list[ProbeCase]:
    rows, weights, dtype = linear_w8a8(inputs)[0].arguments
    (bias,) = inputs.placed((inputs.host_normal(_OUTPUTS).float() * 20000).int())
    arguments = rows._replace(scales=None), weights, bias, dtype
    return [ProbeCase(arguments, (HALF_ERROR,), weights=(1,))]


def swiglu(inputs: Inputs) -> list[ProbeCase]:
    return [ProbeCase((inputs.normal(TOKENS, 2 * _OUTPUTS),), (HALF_ERROR,))]


def swiglu_quantise(inputs: Inputs) -> list[ProbeCase]:
    return [ProbeCase(swiglu(inputs)[0].arguments, (_ONE_STEP + HALF_ERROR,), _dequantised)]


def int8_rows(inputs: Inputs, width: int) -> Int8Rows:
    return portable.quantise_tokens(inputs.normal(TOKENS, width))


def int8_weights(inputs: Inputs, *shape: int) -> Int8Weights:
    """Matrices [..., N, K] as they are loaded. A product with them keeps its input's size."""
    values = torch.randint(
        -127, 128, shape, generator=inputs.generator, dtype=torch.int8, device="cpu"
    )
    scales = (inputs.host_normal(*shape[:-1]).float().abs() + 0.5) / (100 * shape[-1] ** 0.5)
    values, scales = inputs.placed(values, scales)
    return Int8Weights(values.mT, scales)


def _dequantised(rows: Int8Rows) -> Sequence[Tensor]:
    assert rows.scales is not None
    return (rows.values.cpu() * rows.scales.cpu().unsqueeze(1),)
