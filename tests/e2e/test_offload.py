"""Blocks go to the host and come back into a cache of NaN."""

import pytest
from vllm import SamplingParams, TokensPrompt

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import (
    INT8_CACHES,
    assert_matches_transformers,
    engine,
    layout,
    mtp,
    replays,
)
from tests.e2e.offload import OFFLOAD, counter, empty_the_device
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

CACHED = {"prompt_logprobs": False}  # those would be computed anew


def test_both_int8_caches_and_the_drafts_come_back_under_dcp(checkpoint):
    prompts = make_prompts([300, 560])
    options = layout(tp=2, dcp=2) | INT8_CACHES | mtp() | OFFLOAD
    with engine(checkpoint(mtp=True), **options) as llm:
        first = run_with_drafts(llm, prompts, **CACHED)
        empty_the_device(llm)
        again = run_with_drafts(llm, prompts, **CACHED)
        assert_drafts_match_reference(llm, again)
        assert again.drafts == first.drafts
        assert counter("external_prefix_cache_hits") == 256 + 512
        # Two ranks and four layers, each with 128 main rows and 256 of the indexer in a block.
        assert counter("kv_offload_load_bytes") == 3 * 2 * 4 * (128 * 656 + 256 * 130)
        assert replays(llm) > 0


@pytest.fixture(scope="module")
def pipeline(checkpoint):
    """The stages' blocks differ in size, and the second has GLM's layers without an indexer."""
    model = checkpoint("glm_moe_dsa", num_layers=5, index_topk_freq=4, index_skip_topk_offset=3)
    keys = {"kv_connector_extra_config": {"blocks_per_chunk": 2}}
    options = {
        "additional_config": {"max_attention_window": [0, 140]},
        "block_size": 16,
        "max_model_len": 384,
        "num_gpu_blocks_override": 90,
        "kv_transfer_config": keys,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_PP_LAYER_PARTITION", "2,3")
        with engine(model, **layout(pp=2), **OFFLOAD, **options) as llm:
            yield llm


def test_windows_come_back_in_every_stage(pipeline):
    prompts = make_prompts([330])
    assert_matches_transformers(pipeline, prompts, **CACHED)
    empty_the_device(pipeline)
    before = counter("external_prefix_cache_hits")
    assert_matches_transformers(pipeline, prompts, **CACHED)
    assert counter("external_prefix_cache_hits") - before == 320


def test_blocks_are_stored_before_other_requests_take_them(pipeline):
    """Together the prompts need twice the device's blocks."""
    prompts = make_prompts([330] * 4, seed=1)
    once = SamplingParams(max_tokens=1, detokenize=False)
    pipeline.generate([TokensPrompt(prompt_token_ids=each) for each in prompts], once)
    before = counter("external_prefix_cache_hits")
    assert_matches_transformers(pipeline, prompts[:2], **CACHED)
    assert counter("external_prefix_cache_hits") - before >= 320
