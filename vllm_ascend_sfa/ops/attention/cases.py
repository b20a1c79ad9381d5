"""Probe cases of the attention."""

from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, paged_slots
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.cases import EXACT, HALF_ERROR, TOKENS, Inputs, ProbeCase
from vllm_ascend_sfa.ops.quantise import (
    pack_main_rows,
)

LSE_ERROR = 2e-3


def sparse_attention(inputs: Inputs) -> list[ProbeCase]:
    positions, *batch = inputs.placed(inputs.host_picks()[1], *inputs.host_batch())
    arguments = attention_inputs(inputs, inputs.shapes.heads)
    # The last two tokens have no keys.
    call = *arguments, positions, PagedBatch(*batch), 0.07
    return [ProbeCase(call, (HALF_ERROR,), lambda out: (out[:-2],))]


def partial_attention(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    slots = paged_slots(inputs.host_batch().block_table, shapes.block_size, *inputs.host_picks())
    arguments = attention_inputs(inputs, shapes.dcp_heads or shapes.heads)
    return [ProbeCase((*arguments, *inputs.placed(slots), 0.07), (HALF_ERROR, LSE_ERROR))]


def part_query(inputs: Inputs) -> list[ProbeCase]:
    packed = inputs.normal(2, TOKENS, inputs.shapes.heads, LATENT_WIDTH + ROPE_WIDTH)
    return [ProbeCase((packed,), (EXACT, EXACT))]


def attention_inputs(inputs: Inputs, heads: int) -> tuple[Tensor, Tensor, Planes]:
    rows = inputs.blocks * inputs.shapes.block_size
    latent, rope = (inputs.host_normal(rows, width) for width in (LATENT_WIDTH, ROPE_WIDTH))
    planes = (
        (pack_main_rows(latent, rope, inputs.shapes.c8),) if inputs.shapes.c8 else (latent, rope)
    )
    return (
        inputs.strided(TOKENS, heads, LATENT_WIDTH),
        inputs.strided(TOKENS, heads, ROPE_WIDTH),
        inputs.placed(*(plane.unflatten(0, (inputs.blocks, -1)) for plane in planes)),
    )
