"""Probe cases of dense attention."""

import math

import torch

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.cases import HALF_ERROR, Inputs, ProbeCase, host_ints
from vllm_ascend_sfa.ops.dense.runs import PAGE, DenseRun
from vllm_ascend_sfa.ops.quantise import pack_main_rows


def copy_blocks(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    count = math.lcm(PAGE, shapes.block_size) // shapes.block_size
    rows = (count + 1) * shapes.block_size
    latent, rope = (inputs.host_normal(rows, width) for width in (LATENT_WIDTH, ROPE_WIDTH))
    planes = (pack_main_rows(latent, rope, shapes.c8),) if shapes.c8 else (latent, rope)
    cache = inputs.placed(*(plane.unflatten(0, (count + 1, -1)) for plane in planes))
    blocks = inputs.placed(host_ints(range(count, 0, -1)))
    return [ProbeCase((cache, *blocks, shapes.dtype), (HALF_ERROR, HALF_ERROR))]


def dense_attention(inputs: Inputs) -> list[ProbeCase]:
    """A prompt and a later chunk, each of over 16 queries, and after a gap a run of its own.

    In a step that is split by token, a rank has all the model's heads. The vendor's document allows
    128 in one place and 64 in another.
    """
    tables = inputs.placed(host_ints([[3, 3], [2, 0]]), host_ints([[1]]))
    runs = [DenseRun(1, [17, 37], [17, PAGE + 9], tables[0]), DenseRun(40, [18], [30], tables[1])]
    all_heads = _case(inputs, [DenseRun(0, [17], [20], tables[1])], heads=128)
    return [_case(inputs, runs, inputs.shapes.heads), all_heads]


def _case(inputs: Inputs, runs: list[DenseRun], heads: int) -> ProbeCase:
    rows = runs[-1].stop + 1, heads
    query = inputs.strided(*rows, LATENT_WIDTH), inputs.strided(*rows, ROPE_WIDTH)
    keys = inputs.normal(4, PAGE, LATENT_WIDTH), inputs.normal(4, PAGE, ROPE_WIDTH)
    out = torch.ones(*rows, LATENT_WIDTH, dtype=inputs.shapes.dtype, device=inputs.device)
    return ProbeCase((*query, keys, runs, 0.07, out), (HALF_ERROR,), lambda _: (out,))
