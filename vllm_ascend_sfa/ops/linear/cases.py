"""Probe cases of the quantised products."""

import torch

from vllm_ascend_sfa.cache.formats import (
    LATENT_WIDTH,
)
from vllm_ascend_sfa.ops.cases import HALF_ERROR, TOKENS, Inputs, ProbeCase, host_ints
from vllm_ascend_sfa.ops.quantise import (
    quantise,
)


def linear_w8a8(inputs: Inputs) -> list[ProbeCase]:
    values, scales = quantise(inputs.host_normal(LATENT_WIDTH, inputs.shapes.hidden_size))
    x = inputs.strided(TOKENS, inputs.shapes.hidden_size)
    return [ProbeCase((x, *inputs.placed(values, scales.view(-1) / 64)), (HALF_ERROR,))]


def linear_w8a8_static(inputs: Inputs) -> list[ProbeCase]:
    x, weight, scales = linear_w8a8(inputs)[0].arguments
    bias = (inputs.host_normal(LATENT_WIDTH).float() * 20000).int()
    # The largest inputs saturate.
    step = torch.tensor([0.017], dtype=torch.float32, device="cpu")
    calibration = inputs.placed(bias, step, host_ints([-21]))
    return [ProbeCase((x, weight, scales / 64, *calibration), (HALF_ERROR,))]
