"""Which engines find each other's blocks in a pool."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.launch import EXAMPLES
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.transfer.pool.keys import namespace
from vllm_ascend_sfa.transfer.pool.service import Service

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
DCP2 = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.fixture(scope="module")
def name_of(make_config, checkpoint):
    def name_of(model=None, stage=slice(None), **args):
        config = make_config(model or checkpoint(mtp=True), **args)
        parallel = config.parallel_config
        sizes = config.cache_config.block_size, parallel.decode_context_parallel_size
        sharded, specs = ShardedLayout(*sizes, parallel.cp_kv_cache_interleave_size), {}
        for layer in list(layer_specs(config))[stage]:
            if layer.has_indexer:
                keys = cache_spec(layer.indexer_format, ReplicatedLayout(*sizes))
                specs[f"{layer.index}.k"] = keys
            specs[f"{layer.index}.main"] = cache_spec(layer.main_format, sharded)
        return namespace(config, [specs])

    return name_of


def test_whatever_changes_a_values_bytes_changes_its_key(name_of, checkpoint):
    engines = [
        {},
        {"model": checkpoint("glm_moe_dsa", mtp=True)},
        {"load_format": "dummy"},
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "int8"},
        {"attention_config": {"indexer_kv_dtype": "int8"}},
        MTP,
        {"additional_config": {"max_attention_window": 64}},
        {"block_size": 64},
        DCP2,
        DCP2 | {"cp_kv_cache_interleave_size": 128},
        {"stage": slice(1)},
        {"stage": slice(2)},
    ]
    assert len({name_of(**each) for each in engines}) == len(engines)


def test_ranks_that_hold_the_same_rows_have_the_same_key(name_of):
    assert name_of(tensor_parallel_size=2, cp_kv_cache_interleave_size=4) == name_of()


def test_the_keys_of_format_version_1_stay_as_they_were_released(name_of, tmp_path):
    """If this fails, pools that users have filled would no longer be found."""
    shutil.copy(EXAMPLES / "configs/glm-5/config.json", tmp_path)
    names = "model.norm.weight", *(f"model.layers.3.mlp.experts.{n}.up_proj.weight" for n in (0, 1))
    weights = {name: torch.arange(3000.0) + index for index, name in enumerate(names)}
    save_file(weights, tmp_path / "model.safetensors")
    options = {"dtype": "bfloat16", "kv_cache_dtype": "int8", **MTP, **DCP2}
    released = "sfa1:glm_moe_dsa:bfloat16+int8:block128:dcp2x1:1f8148f97b09aa3040c5d3153497f339"
    assert name_of(tmp_path, **options) == released


def test_no_batch_overflows_the_tcp_transport():
    class Store:
        def batch_get_into_multi_buffers(self, keys, addresses, sizes):
            batches.append(sum(map(len, addresses)))
            return list(map(int, keys))

    batches, pieces = [], [[1] * 183] * 12  # 61 layers of three planes
    assert Service(Store(), 0).get(list(map(str, range(12))), pieces, pieces) == list(range(12))
    assert batches == [5 * 183, 5 * 183, 2 * 183]
