"""Scratch memory. It follows from shapes alone, so every request here reads one block of zeros."""

import pytest
import torch

from tests.ut.steps import OPS, select_topk
from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.cache.formats import indexer_format, main_format
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.ops.attention import PARTIAL_ATTENTION, SPARSE_ATTENTION
from vllm_ascend_sfa.ops.workspace import workspace_bytes

CPU = torch.device("cpu")
TOP_K = 2048
peak_memory = CpuDevice().peak_memory


def blank_cache(cache_format, block_size):
    size = block_size * cache_format.bytes_per_token
    return cache_format.split(torch.zeros(size, dtype=torch.uint8), block_size)


def batch_in_one_block(run, context, block_size):
    ends = torch.arange(1, run.num_requests + 1, dtype=torch.int32) * run.query_len
    table = ends.new_zeros(run.num_requests, context // block_size)
    return PagedBatch(ends, torch.full_like(ends, context), table)


def indexer_peak(run, context, heads, cache_dtype, block_size=128):
    tokens = run.num_requests * run.query_len
    query, weights = torch.zeros(tokens, heads, 128), torch.zeros(tokens, heads)
    cache = blank_cache(indexer_format(cache_dtype), block_size)
    batch = batch_in_one_block(run, context, block_size)
    out = batch.key_lens.new_empty(tokens, TOP_K)
    return peak_memory(lambda: select_topk(query, weights, cache, batch, out, [run], [context]))


def attention_scratch(tokens, cache_dtype, partial):
    query = torch.zeros(tokens, 128, 576, dtype=torch.bfloat16).split(512, -1)
    cache = blank_cache(main_format(cache_dtype), 128)
    picks = torch.zeros(tokens, TOP_K, dtype=torch.int32)
    if partial:
        peak = peak_memory(lambda: OPS[PARTIAL_ATTENTION](*query, cache, picks, 1.0))
        return peak - tokens * 128 * (512 + 1) * 4
    batch = batch_in_one_block(QueryRun(1, tokens), 131072, 128)
    peak = peak_memory(lambda: OPS[SPARSE_ATTENTION](*query, cache, picks, batch, 1.0))
    return peak - tokens * 128 * 512 * 2


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.int8])
def test_indexer_memory_does_not_grow_with_tokens_times_context(cache_dtype):
    """At 131072 context, a chunk whose score matrix alone exceeds the workspace stays inside it."""
    assert workspace_bytes(CPU) < 72 * 131072 * 4
    few, many = (indexer_peak(QueryRun(1, n), 131072, 1, cache_dtype) for n in (16, 72))
    assert many <= workspace_bytes(CPU)
    assert many <= 1.01 * few


@pytest.mark.parametrize(
    ("run", "context", "heads", "block_size"),
    [
        (QueryRun(1, 2), 131072, 64, 128),
        (QueryRun(1, 64), 3072, 64, 1024),
        (QueryRun(128, 1), 2176, 32, 128),
        (QueryRun(64, 1), 3072, 32, 1024),
    ],
)
def test_indexer_stays_in_its_workspace_with_real_heads(run, context, heads, block_size):
    """Long contexts, wide decode batches and the largest block size all fit."""
    assert indexer_peak(run, context, heads, torch.int8, block_size) <= workspace_bytes(CPU)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.int8])
def test_attention_memory_does_not_grow_with_tokens(cache_dtype, partial):
    """With 128 heads and top-k 2048, the picked rows of eight tokens would exceed the workspace."""
    assert workspace_bytes(CPU) < 8 * TOP_K * 576 * 4
    few, many = (attention_scratch(tokens, cache_dtype, partial) for tokens in (2, 8))
    assert many <= workspace_bytes(CPU)
    assert many <= 1.01 * few
