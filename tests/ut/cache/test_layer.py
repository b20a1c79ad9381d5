import pytest
import torch
from vllm.config import set_current_vllm_config

from tests.ut.ranks import Rank, bind_poisoned_cache, cache_layers
from tests.ut.settings.refusal import refused
from tests.ut.steps import Step, randn, run_indexer, written_slots
from vllm_ascend_sfa.cache.write_check import check_last_slot

INT8_INDEXER = {"indexer_kv_dtype": "int8"}


def test_two_configurations_in_one_process_keep_their_own_formats(make_config):
    configs = [
        make_config(dtype="bfloat16", kv_cache_dtype="int8"),
        make_config(dtype="bfloat16", attention_config=INT8_INDEXER),
    ]
    with set_current_vllm_config(configs[1]):
        layers = [layer for config in configs for layer in cache_layers(config)]
    assert [layer.spec.page_size_bytes // 128 for layer in layers] == [656, 256, 1152, 130]


@pytest.fixture(scope="module")
def dcp_config(make_config):
    return make_config(
        dtype="bfloat16",
        attention_config=INT8_INDEXER,
        tensor_parallel_size=4,
        decode_context_parallel_size=4,
    )


def test_under_dcp_a_page_holds_a_share_of_the_main_rows_and_all_indexer_keys(dcp_config):
    main, indexer = cache_layers(dcp_config)
    assert main.spec.page_size_bytes == 512 * 1152 // 4
    assert indexer.spec.page_size_bytes == 512 * 130
    # With two dtypes vLLM would zero new pages as if their bytes were adjacent.
    assert main.spec.dtype == indexer.spec.dtype


def test_a_row_of_pages_is_one_scheduler_block_in_every_plane(dcp_config):
    for layer, rows in zip(cache_layers(dcp_config), [128, 512], strict=True):
        memory = torch.full((3, layer.spec.page_size_bytes), 0xFF, dtype=torch.uint8)
        layer.bind_kv_cache(memory)
        for pages in layer.pages():
            pages[1].zero_()
        assert written_slots(layer.kv_cache) == list(range(rows, 2 * rows))
        assert (memory == 0).sum() == layer.spec.page_size_bytes


@pytest.mark.parametrize(("requests", "rows"), [(12, 13), (3, 4)])
def test_padding_rows_write_nothing(make_config, requests, rows):
    """A draft step under DP: the model's rows are padded to the busiest rank's, and no more."""
    config = make_config(max_num_seqs=16)
    step = Step.shuffled([(1, 1)] * requests, 128, padding=rows - requests)
    main, indexer = cache_layers(config)
    for layer in (main, indexer):
        bind_poisoned_cache(layer, step.num_blocks)
    picks, new_rows = torch.full((rows, 16), 777, dtype=torch.int32), randn(rows, 576)
    with Rank(config, 2).running(step):
        run_indexer(indexer, randn(rows, 4, 128), randn(rows, 128), randn(rows, 4), picks)
        main.store(new_rows, main.step_metadata().slots, main.kv_cache)
        out = main(randn(rows, 8, 512), randn(rows, 8, 64), picks)

    slots = sorted(blocks[0] * 128 for blocks in step.table)
    assert written_slots(main.kv_cache) == written_slots(indexer.kv_cache) == slots
    # Each request's only key is its own token's.
    stored = torch.rms_norm(new_rows[:requests, None, :512], [512], eps=1.0)
    torch.testing.assert_close(out[:requests], stored.expand(-1, 8, -1))
    assert out.shape == (rows, 8, 512)


def test_a_write_that_misses_a_large_cache_stops_the_start(dcp_config, monkeypatch):
    for layer in cache_layers(dcp_config):
        layer.bind_kv_cache(torch.zeros(3, layer.spec.page_size_bytes, dtype=torch.uint8))
        check_last_slot(layer, torch.bfloat16)
        assert not any(plane.any() for plane in layer.kv_cache)

        def wrap_around(rows, slots, cache, layer=layer):
            type(layer).store(layer, rows, slots % layer.spec.layout.rows_per_page, cache)

        monkeypatch.setattr(layer, "store", wrap_around)
        with refused(layer.layer_name, "did not arrive", "portable_operators"):
            check_last_slot(layer, torch.bfloat16)
