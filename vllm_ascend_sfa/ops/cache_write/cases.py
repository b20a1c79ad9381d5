"""Probe cases of the cache writes. They do not compare slot 0, which may hold anything."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    C8_ROW_BYTES,
    C8_SCALE_OFFSET,
    INDEXER_SCALE_DTYPES,
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
)
from vllm_ascend_sfa.ops.cases import EXACT, FP32_ERROR, LARGEST_STEP, TOKENS, Inputs, ProbeCase
from vllm_ascend_sfa.ops.quantise import (
    unpack_main_rows,
)


def write_rows(inputs: Inputs) -> list[ProbeCase]:
    rows = inputs.strided(TOKENS, LATENT_WIDTH), inputs.strided(TOKENS, ROPE_WIDTH)
    planes = [inputs.normal(64, row.shape[1]) for row in rows]
    live = [plane[1:] for plane in planes]
    return [ProbeCase((rows, inputs.write_slots(), planes), (EXACT,) * 2, lambda _: live)]


def write_main(inputs: Inputs) -> list[ProbeCase]:
    rows = inputs.strided(TOKENS, LATENT_WIDTH), inputs.strided(TOKENS, ROPE_WIDTH)
    cache = inputs.c8_rows(C8_ROW_BYTES)

    def read(_: None) -> Sequence[Tensor]:
        stored = cache.cpu()[1:]
        scales = stored[:, C8_SCALE_OFFSET:].contiguous().view(torch.float32)
        return stored[:, :LATENT_WIDTH], unpack_main_rows(stored, rows[1].dtype)[1], scales

    tolerances = LARGEST_STEP[inputs.c8], EXACT, FP32_ERROR
    return [ProbeCase((*rows, inputs.write_slots(), cache), tolerances, read)]


def write_indexer(inputs: Inputs) -> list[ProbeCase]:
    keys = inputs.c8_rows(INDEXER_WIDTH)
    scales = torch.full((64,), 0.01, dtype=INDEXER_SCALE_DTYPES[inputs.c8], device=inputs.device)
    arguments = inputs.strided(TOKENS, INDEXER_WIDTH), inputs.write_slots(), keys, scales
    live = keys[1:], scales[1:]
    return [ProbeCase(arguments, (LARGEST_STEP[inputs.c8], 2**-10), lambda _: live)]
