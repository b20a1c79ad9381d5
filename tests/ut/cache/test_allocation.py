"""What vLLM's runner gets back from the allocation, and so copies and hands to a KV connector."""

import pytest
import torch
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from tests.ut.ranks import ATTENTION, CPU, INDEXER, cache_layers
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.cache.allocation import allocate_caches

BLOCKS, BLOCK_SIZE, DCP = 5, 16, 2


@pytest.fixture
def engine(make_config):
    """The two layers, vLLM's placement of them, and a function that allocates it."""
    config = make_config(
        dtype="bfloat16",
        block_size=BLOCK_SIZE,
        max_model_len=64,
        num_gpu_blocks_override=BLOCKS,
        attention_config={"indexer_kv_dtype": "int8"},
        tensor_parallel_size=DCP,
        decode_context_parallel_size=DCP,
    )
    config.cache_config.kv_cache_layout = "LBNHC"
    layers, by_name = cache_layers(config), config.compilation_config.static_forward_context
    wanted = [get_kv_cache_layer_configs(config)]
    groups = get_global_kv_cache_groups(config, wanted)
    (placement,) = get_kv_cache_configs(config, wanted, [1 << 20], groups)
    return layers, placement, lambda: allocate_caches(by_name, placement, CPU, [BLOCK_SIZE], config)


def test_each_plane_comes_zeroed_with_one_row_for_each_block(engine):
    _, placement, allocate = engine
    pages = allocate()
    assert {name: (len(rows), rows[0].nbytes) for name, rows in pages.items()} == {
        f"{ATTENTION}:latent": (BLOCKS, BLOCK_SIZE * 512 * 2),
        f"{ATTENTION}:rope": (BLOCKS, BLOCK_SIZE * 64 * 2),
        f"{INDEXER}:key": (BLOCKS, DCP * BLOCK_SIZE * 128),
        f"{INDEXER}:scale": (BLOCKS, DCP * BLOCK_SIZE * 2),
    }
    assert sum(rows.nbytes for rows in pages.values()) == placement.kv_cache_tensors[0].size
    assert not any(rows.any() for rows in pages.values())


def test_vllm_zeroes_no_page_although_the_formats_differ(engine):
    """It would take a page's bytes for adjacent, and wipe parts of other blocks."""
    _, placement, _ = engine
    assert not placement.needs_kv_cache_zeroing


def test_vllms_copy_of_a_block_moves_its_rows_in_every_plane_of_the_layers(engine):
    layers, _, allocate = engine
    pages = allocate()
    planes = [plane.view(BLOCKS, -1) for layer in layers for plane in layer.kv_cache]
    for plane in planes:
        plane.copy_(torch.arange(BLOCKS).unsqueeze(1))
    copy_kv_cache_blocks_inplace(pages.values(), BLOCKS, [KVCacheBlockCopy(3, 1)])
    assert all((plane == torch.tensor([[0], [3], [2], [3], [4]])).all() for plane in planes)


def test_a_cache_that_loses_writes_is_not_handed_over(engine, monkeypatch):
    (_, indexer), _, allocate = engine
    store = indexer.store
    monkeypatch.setattr(indexer, "store", lambda rows, slots, to: store(rows, slots % 32, to))
    with refused(INDEXER, "did not arrive", "portable_operators"):
        allocate()
