"""The planner's groups and places, in the memory that vLLM allocates from them."""

import pytest
import torch
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache

from tests.ut.ranks import CPU
from tests.ut.steps import OPS
from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.settings.layers import layer_spec

LAYERS, BLOCK, MEMORY = 8, 16, 2 << 20
WITH_INDEXER, WITH_INT8_INDEXER = (0, 1, 2, 5, 6), [1, 2, 6]


@pytest.fixture
def planned(make_config):
    """planned(windows, **engine_args) -> the plan, and the layers with their memory bound."""

    def plan(windows, **engine_args):
        config = make_config(
            dtype="bfloat16",
            block_size=BLOCK,
            max_model_len=64,
            hf_overrides={"num_hidden_layers": LAYERS},
            attention_config={"indexer_kv_dtype": "int8"},
            additional_config={
                "max_attention_window": windows,
                "indexer_kv_dtype_layers": WITH_INT8_INDEXER,
            },
            **engine_args,
        )
        for layer in range(LAYERS):
            AttentionLayer(f"layers.{layer}.attn", layer_spec(config, layer), config, OPS, 8, 1.0)
            if layer in WITH_INDEXER:
                IndexerLayer(f"layers.{layer}.indexer", layer_spec(config, layer), config, OPS)
        wanted = [get_kv_cache_layer_configs(config)]
        groups = get_global_kv_cache_groups(config, wanted)
        (result,) = get_kv_cache_configs(config, wanted, [MEMORY], groups)
        layers = config.compilation_config.static_forward_context
        for name, memory in allocate_kv_cache(result, CPU, KVCacheLayout.LBNHC).items():
            layers[name].bind_kv_cache(memory)
        return result, layers

    return plan


def layer_numbers(plan):
    return sorted(
        sorted({int(name.split(".")[1]) for name in group.layer_names})
        for group in plan.kv_cache_groups
    )


def test_without_windows_one_group_takes_the_memory_with_no_waste(planned):
    plan, _ = planned([0])
    assert layer_numbers(plan) == [list(range(LAYERS))]
    assert plan.num_blocks == MEMORY // (BLOCK * (LAYERS * 1152 + 3 * 130 + 2 * 256))


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([32, 0], [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ([32, 32, 32, 0], [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ([0, *[32] * 7], [[0], [1, 5], [2, 6], [3, 7], [4]]),
        ([16, 32, 0], [[0, 6], [1, 7], [2, 5], [3], [4]]),
    ],
)
def test_a_group_has_one_window_and_about_as_many_layers_as_any(planned, windows, expected):
    assert layer_numbers(planned(windows)[0]) == expected


def test_under_dcp_no_block_is_freed_so_windows_share_one_group(planned):
    plan, _ = planned([32, 0], tensor_parallel_size=2, decode_context_parallel_size=2)
    assert layer_numbers(plan) == [list(range(LAYERS))]


@pytest.mark.parametrize("windows", [[0], [32, 0], [32, 32, 32, 0], [16, 32, 0]], ids=str)
def test_blocks_that_serve_different_groups_never_overlap(planned, windows):
    plan, layers = planned(windows)
    groups = plan.kv_cache_groups
    assert sorted(name for group in groups for name in group.layer_names) == sorted(layers)
    assert all(tensor.size <= MEMORY for tensor in plan.kv_cache_tensors)

    # The groups take the blocks in turn. Each plane of each block gets a byte of its own.
    pages = [
        plane[block].view(torch.uint8)
        for turn, group in enumerate(groups)
        for name in group.layer_names
        for plane in layers[name].pages()
        for block in range(turn, plan.num_blocks, len(groups))
    ]
    for mark, page in enumerate(pages):
        page.fill_(mark % 251)
    assert all((page == mark % 251).all() for mark, page in enumerate(pages))
