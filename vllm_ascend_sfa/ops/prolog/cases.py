"""Probe cases of the fused operators before the attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    INDEXER_WIDTH,
    LATENT_WIDTH,
    ROPE_WIDTH,
    CacheFormat,
    Planes,
    indexer_format,
    main_format,
)
from vllm_ascend_sfa.ops.cases import (
    EXACT,
    HALF_ERROR,
    LARGEST_STEP,
    TOKENS,
    Inputs,
    ProbeCase,
    host_ints,
)
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.ops.prolog.kernels import ONE_LAUNCH_TOKENS
from vllm_ascend_sfa.ops.quantise import unpack_main_rows

_SLOTS, _BLOCK_SIZE = 64, 16


def store_latent(inputs: Inputs) -> list[ProbeCase]:
    cases = []
    if inputs.shapes.c8:  # for which the kernel shares out a long step in another way
        slots = [-1 if token % 17 else 1 + token // 17 for token in range(ONE_LAUNCH_TOKENS + 1)]
        cases.append(_store_latent(inputs, *inputs.placed(host_ints(slots))))
    return [*cases, _store_latent(inputs, inputs.write_slots())]


def _store_latent(inputs: Inputs, slots: Tensor) -> ProbeCase:
    shapes, tokens = inputs.shapes, len(slots)
    cache = _cache(inputs, main_format(shapes.c8 or shapes.dtype))
    rows, weight = inputs.strided(tokens, LATENT_WIDTH + ROPE_WIDTH), inputs.normal(LATENT_WIDTH)

    def read(_: None) -> Sequence[Tensor]:
        stored = _live_rows(cache)
        return unpack_main_rows(stored[0], shapes.dtype) if shapes.c8 else stored

    arguments = rows, weight, 1e-6, _rope(inputs, tokens), slots, cache
    return ProbeCase(arguments, (_stored_error(inputs), HALF_ERROR), read)


def store_indexer_key(inputs: Inputs) -> list[ProbeCase]:
    return [_store_indexer_key(inputs, interleaved) for interleaved in (False, True)]


def _store_indexer_key(inputs: Inputs, interleaved: bool) -> ProbeCase:
    cache = _cache(inputs, indexer_format(inputs.shapes.c8 or inputs.shapes.dtype))
    weight, bias = inputs.normal(2, INDEXER_WIDTH).float()

    def read(_: None) -> Sequence[Tensor]:
        keys, *scales = _live_rows(cache)
        return (keys.float() * scales[0] if scales else keys,)

    key, norm = inputs.strided(TOKENS, INDEXER_WIDTH), LayerNorm(weight, bias, 1e-6)
    arguments = key, norm, _rope(inputs), interleaved, inputs.write_slots(), cache
    return ProbeCase(arguments, (_stored_error(inputs),), read)


def prepare_indexer_query(inputs: Inputs) -> list[ProbeCase]:
    return [_prepare_indexer_query(inputs, interleaved) for interleaved in (False, True)]


def _prepare_indexer_query(inputs: Inputs, interleaved: bool) -> ProbeCase:
    heads = inputs.shapes.indexer_heads
    original = inputs.normal(TOKENS, heads, INDEXER_WIDTH)
    query = original.clone()

    def read(prepared: IndexerQuery) -> Sequence[Tensor]:
        values, scales = prepared.values.cpu(), prepared.scales
        scaled = values if scales is None else values.float() * scales.cpu().unsqueeze(-1)
        return prepared.weights, scaled

    def reset() -> None:
        query.copy_(original)

    arguments = query, inputs.strided(TOKENS, heads), _rope(inputs), interleaved, inputs.shapes.c8
    return ProbeCase(arguments, (EXACT, _stored_error(inputs)), read, reset=reset)


def rotate_query(inputs: Inputs) -> list[ProbeCase]:
    heads = inputs.shapes.heads
    query_rope = inputs.strided(TOKENS, heads, ROPE_WIDTH)
    arguments = inputs.normal(TOKENS, heads, LATENT_WIDTH), query_rope, _rope(inputs)
    # Without packing the latent is passed through, so only the packed case can fail in a graph.
    return [ProbeCase((*arguments, packed), (EXACT, HALF_ERROR)) for packed in (True, False)]


def project_heads(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    sizes = (shapes.key_width, LATENT_WIDTH), (LATENT_WIDTH, shapes.value_width)
    return [
        ProbeCase(
            (
                inputs.strided(TOKENS, shapes.heads, depth),
                inputs.normal(shapes.heads, depth, width),
            ),
            (HALF_ERROR,),
        )
        for depth, width in sizes
    ]


def _rope(inputs: Inputs, tokens: int = TOKENS) -> Rope:
    angles = inputs.normal(tokens, ROPE_WIDTH // 2).repeat(1, 2)
    return Rope(angles.cos(), angles.sin())


def _cache(inputs: Inputs, cache_format: CacheFormat) -> Planes:
    size = _SLOTS * cache_format.bytes_per_token
    memory = torch.zeros(size, dtype=torch.int8, device=inputs.device)
    return cache_format.split(memory, _BLOCK_SIZE)


def _live_rows(cache: Planes) -> list[Tensor]:
    """Slot 0 may hold anything."""
    return [plane.cpu().flatten(0, 1)[1:] for plane in cache]


def _stored_error(inputs: Inputs) -> float:
    """A 16-bit step before the quantisation can move a value to the next 8-bit step."""
    return HALF_ERROR + (LARGEST_STEP[inputs.c8] if inputs.shapes.c8 else 0)
