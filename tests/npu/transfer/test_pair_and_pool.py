"""A hand-over and a pool on dry NPUs. Their memory is the host's, so Mooncake moves it over TCP."""

from functools import partial

import pytest

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import INT8_INDEXER, assert_matches_transformers, layout, mtp, replays
from tests.transfer.pairs import as_decode, pair
from tests.transfer.pools import beside_pool, hits_of, pool
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


@pytest.fixture(scope="module")
def both(checkpoint, tmp_path_factory):
    graphs = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [2]}}
    decode = layout(tp=2, dcp=2, interleave=128) | graphs | beside_pool(as_decode(), role="kv_both")
    with pytest.MonkeyPatch.context() as patch, pool(tmp_path_factory.mktemp("pool"), "32MB"):
        patch.setenv("MC_FORCE_TCP", "1")
        with pair(checkpoint(mtp=True), decode=decode, **mtp(), **INT8_INDEXER) as running:
            yield running
            running.assert_no_block_is_held()


def test_each_rank_reads_on_its_own_device_into_aligned_memory(both):
    both.collective_rpc("watch_reads")
    run = run_with_drafts(both, make_prompts([130, 290]), prompt_logprobs=False)
    assert_drafts_match_reference(both, run)
    assert both.counter("external_prefix_cache_hits") == 129 + 289
    assert replays(both) > 0
    assert both.collective_rpc("watched_reads") == [
        {"protocol": "ascend", "devices": [rank], "misaligned_bytes": 0} for rank in range(2)
    ]


def test_each_rank_stores_and_loads_on_its_own_device(both):
    both.collective_rpc("watch_pool")
    prompts = make_prompts([290], seed=1)
    check = partial(assert_matches_transformers, both.decode, prompts, prompt_logprobs=False)
    assert [hits_of(both.decode, check), hits_of(both.decode, check)] == [0, 256]
    assert both.collective_rpc("pool_devices") == [[0], [1]]
