"""Probe cases of the norms and the rope."""

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.cases import HALF_ERROR, TOKENS, Inputs, ProbeCase


def rms_norm(inputs: Inputs) -> list[ProbeCase]:
    x = inputs.strided(TOKENS, LATENT_WIDTH)
    return [ProbeCase((x, inputs.normal(LATENT_WIDTH), 1e-6), (HALF_ERROR,))]


def add_rms_norm(inputs: Inputs) -> list[ProbeCase]:
    x, residual = inputs.normal(2, TOKENS, inputs.shapes.hidden_size)
    return [ProbeCase((x, residual, inputs.normal(x.shape[1]), 1e-6), (HALF_ERROR,) * 2)]


def rope(inputs: Inputs) -> list[ProbeCase]:
    """The vendor has an operator for each pairing."""
    return [_rope(inputs, interleaved) for interleaved in (False, True)]


def _rope(inputs: Inputs, interleaved: bool) -> ProbeCase:
    x = inputs.strided(TOKENS, inputs.shapes.indexer_heads, ROPE_WIDTH)
    angles = inputs.normal(TOKENS, ROPE_WIDTH // 2).repeat(1, 2)
    return ProbeCase((x, angles.cos(), angles.sin(), interleaved), (HALF_ERROR,))
