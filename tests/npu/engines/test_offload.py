"""Offload in an engine, whose steps run beside the copies' streams."""

from tests.e2e.engines import INT8_INDEXER, assert_matches_transformers, engine, replays
from tests.e2e.offload import OFFLOAD, counter, empty_the_device
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


def test_blocks_come_back_from_pinned_memory(checkpoint):
    graphs = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [2]}}
    prompts = make_prompts([140, 290])
    with engine(checkpoint(), **OFFLOAD, **INT8_INDEXER, **graphs) as llm:
        assert_matches_transformers(llm, prompts, prompt_logprobs=False)
        empty_the_device(llm)
        assert_matches_transformers(llm, prompts, prompt_logprobs=False)
        assert counter("external_prefix_cache_hits") == 128 + 256
        assert replays(llm) > 0
