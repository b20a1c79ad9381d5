"""Engines that share a pool: who finds whose blocks, and that the answers from them are right."""

from functools import partial

import pytest

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import INT8_CACHES, assert_matches_transformers, engine, layout, mtp, replays
from tests.e2e.offload import counter
from tests.transfer.pairs import as_decode, as_prefill, pair
from tests.transfer.pools import beside_pool, empty_the_device, hits_of, pool, with_pool
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

PROMPTS = make_prompts([300, 560])
OFFLOAD = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
OFFLOAD |= {"kv_connector_extra_config": {"cpu_bytes_to_use": 2**26}}
EAGER = {"enforce_eager": True}


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    """Its memory outlasts the engines."""
    with pool(tmp_path_factory.mktemp("pool"), 0) as running:
        running.add_memory("256MB")
        yield running


def hits(llm, prompts=PROMPTS):
    return hits_of(llm, partial(assert_matches_transformers, llm, prompts, prompt_logprobs=False))


def test_tensor_shards_find_what_split_context_has_stored(checkpoint, shared):
    """Both caches are int8, and the draft's come too. A block has 256 positions."""
    options = INT8_CACHES | mtp() | with_pool()
    with engine(checkpoint(mtp=True), **layout(pcp=2, dcp=2), **options, **EAGER) as first:
        assert hits(first, PROMPTS[:1]) == 0
        empty_the_device(first)
        of_the_short_prompt = shared.keys()
        assert hits(first) == 256
        empty_the_device(first)

    with engine(checkpoint(mtp=True), **layout(tp=2, dcp=2), **options) as second:

        def check_drafts():
            run = run_with_drafts(second, PROMPTS, prompt_logprobs=False)
            assert_drafts_match_reference(second, run)

        assert hits_of(second, check_drafts) == 256 + 512
        assert replays(second) > 0

        # Without the second shard's part of a block, the first shard's is of no use.
        (key,) = (each for each in of_the_short_prompt if "@dcp1@" in each)
        second.collective_rpc("remove_from_pool", args=(key,))
        assert hits(second, PROMPTS[:1]) == 0


def test_a_pipeline_with_windows_finds_only_its_own_blocks(checkpoint):
    """The second stage has GLM's layers without an indexer."""
    model = checkpoint("glm_moe_dsa", num_layers=5, index_topk_freq=4, index_skip_topk_offset=3)
    options = {"additional_config": {"max_attention_window": [0, 140]}} | with_pool() | EAGER
    with engine(model, **layout(pp=2), **options) as llm:
        assert hits(llm) == 0
        assert hits(llm) == 256 + 512


def test_split_context_with_windows_stores_every_cache_group(checkpoint):
    """vLLM's own connector refuses several groups under PCP."""
    options = {"additional_config": {"max_attention_window": [0, 150]}} | with_pool() | EAGER
    with engine(checkpoint(), **layout(pcp=2), **options) as llm:
        assert min(llm.collective_rpc("cache_groups")) > [1]
        assert [hits(llm), hits(llm)] == [0, 256 + 512]


def test_a_pair_a_pool_and_offload_work_side_by_side(checkpoint, shared):
    """The prefill's two ranks hold the same rows, and store each block once between them."""
    windows = {"additional_config": {"max_attention_window": [0, 140]}}
    # So that the decode's cache groups are those of a prefill, which keeps every block.
    windows |= {"disable_hybrid_kv_cache_manager": True}
    prefill, decode = layout(pcp=2) | beside_pool(as_prefill()), beside_pool(as_decode(), OFFLOAD)
    with pair(checkpoint(), prefill, decode, **windows, **EAGER) as both:
        before = shared.keys()
        assert_matches_transformers(both, PROMPTS, prompt_logprobs=False)
        assert both.counter("handover_bytes") == (299 + 559) * 3 * (576 + 128) * 4
        both.forget()
        assert len(shared.keys() - before) == 2 + 4
        assert hits(both.decode) == 256 + 512
        assert counter("kv_offload_load_bytes") == 0

        # A decode stores nothing in the pool, so these come back from its own host memory.
        own = make_prompts([300], seed=1)
        assert [hits(both.decode, own), hits(both.decode, own)] == [0, 256]
        assert counter("kv_offload_load_bytes") > 0
