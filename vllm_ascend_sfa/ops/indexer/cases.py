"""Probe cases of the indexers and of their inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.cases import (
    EXACT,
    HALF_ERROR,
    LARGEST_STEP,
    QUERY_LENS,
    TOKENS,
    Inputs,
    ProbeCase,
)
from vllm_ascend_sfa.ops.indexer import portable
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.quantise import (
    quantise_indexer_rows,
)


class _SelectionCase(ProbeCase):
    def disagreement(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
        """Order is free, and rounding may swap keys that score alike at the edge of the top-k."""
        rows = zip(actual[0].tolist(), expected[0].tolist(), strict=True)
        for token, (picks, wanted) in enumerate(rows):
            if [pick < 0 for pick in picks] != [pick < 0 for pick in wanted]:
                return f"token {token} has the wrong number of picks, or a gap among them"
            swaps = 0 if wanted[-1] < 0 else 1 + len(wanted) // 50
            if (missing := len(set(wanted) - set(picks))) > swaps:
                return f"token {token} lacks {missing} of the portable operator's picks"
        return None


def select_topk(inputs: Inputs) -> list[ProbeCase]:
    shapes = inputs.shapes
    keys = inputs.host_normal(inputs.blocks, shapes.block_size, INDEXER_WIDTH)
    cache = inputs.placed(*(quantise_indexer_rows(keys, shapes.c8) if shapes.c8 else (keys,)))
    heads = TOKENS, shapes.indexer_heads
    values, weights = inputs.host_normal(*heads, INDEXER_WIDTH), inputs.host_normal(*heads)
    if shapes.c8:
        parts = portable.quantise_query(values, weights, shapes.c8)
        query = IndexerQuery(*inputs.placed(*(part for part in parts if part is not None)))
    else:
        query = IndexerQuery(inputs.strided(*heads), *inputs.placed(values))
    batch = PagedBatch(*inputs.placed(*inputs.host_batch()))
    out = torch.zeros(TOKENS, shapes.top_k, dtype=torch.int32, device=inputs.device)
    runs = [QueryRun(1, length) for length in QUERY_LENS]
    arguments = query, cache, batch, out, runs, inputs.key_lens
    return [_SelectionCase(arguments, (), lambda _: (out[: sum(QUERY_LENS)],))]


def quantise_query(inputs: Inputs) -> list[ProbeCase]:
    heads = TOKENS, inputs.shapes.indexer_heads
    arguments = inputs.normal(*heads, INDEXER_WIDTH), inputs.strided(*heads), inputs.c8
    return [ProbeCase(arguments, (EXACT, LARGEST_STEP[inputs.c8], 2**-10))]


def rotate_heads(inputs: Inputs) -> list[ProbeCase]:
    choices = False, True
    return [_rotate_heads(inputs, pairing, spread) for pairing in choices for spread in choices]


def _rotate_heads(inputs: Inputs, interleaved: bool, spread: bool) -> ProbeCase:
    original = inputs.normal(TOKENS, inputs.shapes.indexer_heads, INDEXER_WIDTH)
    x, angles = original.clone(), inputs.normal(TOKENS, ROPE_WIDTH // 2).repeat(1, 2)

    def reset() -> None:
        x.copy_(original)

    arguments = x, angles.cos(), angles.sin(), interleaved, spread
    return ProbeCase(arguments, (HALF_ERROR,), reset=reset)
