"""Probe cases of the norms and the rope."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.cases import HALF_ERROR, LARGEST_STEP, TOKENS, Inputs, ProbeCase, host_ints
from vllm_ascend_sfa.ops.norm_rope.operands import Normed


def rms_norm(inputs: Inputs) -> list[ProbeCase]:
    x = inputs.strided(TOKENS, LATENT_WIDTH)
    return [ProbeCase((x, inputs.normal(LATENT_WIDTH), 1e-6), (HALF_ERROR,))]


def add_rms_norm(inputs: Inputs) -> list[ProbeCase]:
    x, residual = inputs.normal(2, TOKENS, inputs.shapes.hidden_size)
    return [ProbeCase((x, residual, inputs.normal(x.shape[1]), 1e-6), (HALF_ERROR,) * 2)]


def rms_norm_quantised(inputs: Inputs) -> list[ProbeCase]:
    """A layer's first norm and its low-rank query's, for each way of rounding."""
    step = torch.tensor([0.05], dtype=torch.float32, device="cpu")  # the largest results saturate
    x, residual = inputs.normal(2, TOKENS, inputs.shapes.hidden_size)
    low_rank = inputs.strided(TOKENS, inputs.shapes.query_rank)
    tolerances = HALF_ERROR, HALF_ERROR + LARGEST_STEP[torch.int8], HALF_ERROR
    return [
        ProbeCase((rows, added, inputs.normal(rows.shape[1]), 1e-6, static), tolerances, _unrounded)
        for rows, added in ((x, residual), (low_rank, None))
        for static in (None, inputs.placed(step, host_ints([-21])))
    ]


def _unrounded(returned: tuple[Normed, Tensor]) -> Sequence[Tensor]:
    (normed, rows), total = returned
    assert normed is not None and rows is not None
    scales = 1 if rows.scales is None else rows.scales.cpu().unsqueeze(1)
    return normed, rows.values.cpu() * scales, total


def rope(inputs: Inputs) -> list[ProbeCase]:
    """The vendor has an operator for each pairing."""
    return [_rope(inputs, interleaved) for interleaved in (False, True)]


def _rope(inputs: Inputs, interleaved: bool) -> ProbeCase:
    x = inputs.strided(TOKENS, inputs.shapes.indexer_heads, ROPE_WIDTH)
    angles = inputs.normal(TOKENS, ROPE_WIDTH // 2).repeat(1, 2)
    return ProbeCase((x, angles.cos(), angles.sin(), interleaved), (HALF_ERROR,))
