"""A hand-over between dry NPUs. Their memory is the host's, so this Mooncake moves it over TCP."""

import pytest

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import INT8_INDEXER, layout, mtp, replays
from tests.transfer.needs import what_is_missing
from tests.transfer.pairs import pair
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


@pytest.mark.skipif(bool(what_is_missing()), reason=what_is_missing())
def test_each_rank_reads_on_its_own_device_into_aligned_memory(checkpoint, monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    graphs = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [2]}}
    decode = layout(tp=2, dcp=2, interleave=128) | graphs
    with pair(checkpoint(mtp=True), decode=decode, **mtp(), **INT8_INDEXER) as both:
        both.collective_rpc("watch_reads")
        run = run_with_drafts(both, make_prompts([130, 290]), prompt_logprobs=False)
        assert_drafts_match_reference(both, run)
        assert both.counter("external_prefix_cache_hits") == 129 + 289
        assert replays(both) > 0
        assert both.collective_rpc("watched_reads") == [
            {"protocol": "ascend", "devices": [rank], "misaligned_bytes": 0} for rank in range(2)
        ]
        both.assert_no_block_is_held()
