"""Every layout computes what transformers does. One engine serves all the tests of a layout."""

import pytest
from vllm import SamplingParams

from tests.e2e.engines import (
    ON_CPU,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    replays,
    standard_prompts,
)
from vllm_ascend_sfa.tools.comparison.recording import NEW_TOKENS, make_prompts, run_engine

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)
V32, GLM = "deepseek_v32", "glm_moe_dsa"
SMALL_BLOCKS = {"block_size": 16, "num_gpu_blocks_override": 48 * 8}
# V3.2 runs on four ranks in four_card/ and test_query_split.py, and under PCP alone in test_mtp.py.
LAYOUTS = {
    "v32-one-rank": (V32, layout()),
    "glm-one-rank": (GLM, layout()),
    "glm-tp4-dcp4": (GLM, layout(tp=4, dcp=4, interleave=128)),
    "glm-tp2-pcp2-dcp4-ep": (GLM, layout(tp=2, pcp=2, dcp=4, ep=True)),
    "glm-pcp2": (GLM, layout(pcp=2)),
    "v32-pcp2-dcp2-blocks-of-16": (V32, layout(pcp=2, dcp=2, interleave=16) | SMALL_BLOCKS),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def llm(request, checkpoint):
    architecture, parallel = LAYOUTS[request.param]
    with engine(checkpoint(architecture), **parallel) as running:
        assert config_of(running).cache_config.block_size == parallel.get("block_size", 128)
        yield running


def _tokens_in_a_block(config):
    return config.cache_config.block_size * config.parallel_config.decode_context_parallel_size


def test_logprobs_match_transformers_with_graphs_replaying(llm):
    before = replays(llm)
    assert_matches_transformers(llm)
    assert replays(llm) - before >= NEW_TOKENS - 1
    assert all(llm.collective_rpc("null_page_is_zero"))


def test_one_token_chunks_are_prefills(llm):
    """With a budget of 200, these leave chunks of one to three tokens beside decodes."""
    assert_matches_transformers(llm, make_prompts([199, 201, 1, 2, 3], seed=1), new_tokens=4)


def test_a_cached_prefix_gives_the_same_answer(llm):
    prefix = standard_prompts(llm)[-1]
    llm.generate({"prompt_token_ids": prefix}, ONE_TOKEN, use_tqdm=False)
    prompt = prefix[:-20] + make_prompts([30], seed=2)[0]
    page = _tokens_in_a_block(config_of(llm))

    (output,) = llm.generate({"prompt_token_ids": prompt}, ONE_TOKEN, use_tqdm=False)
    assert output.num_cached_tokens == (len(prefix) - 20) // page * page > 0
    assert_matches_transformers(llm, [prompt], new_tokens=4, prompt_logprobs=False)


def test_the_main_cache_is_sharded_and_the_indexer_cache_is_whole(llm):
    config = config_of(llm)
    dcp_size = config.parallel_config.decode_context_parallel_size
    capacity = config.cache_config.num_gpu_blocks * _tokens_in_a_block(config)
    value_bytes = config.model_config.dtype.itemsize
    for rank in llm.collective_rpc("cache_bytes", args=("main",)):
        assert set(rank.values()) == {capacity * 576 * value_bytes // dcp_size}
    for rank in llm.collective_rpc("cache_bytes", args=("indexer",)):
        assert set(rank.values()) == {capacity * 128 * value_bytes}


@pytest.mark.skipif(not ON_CPU, reason="a card's replay hides its launches")
def test_a_steady_step_waits_once_and_exchanges_once_a_layer(llm):
    config = config_of(llm)
    parallel, layers = config.parallel_config, config.model_config.hf_config.num_hidden_layers
    attention_exchanges = layers * (parallel.decode_context_parallel_size > 1)
    # Under PCP all layers but the dense one end in a reduce-scatter, which is an exchange in gloo.
    # With TP as well, a step this small is pooled and takes all-reduces only.
    scatters = parallel.prefill_context_parallel_size > 1 and parallel.tensor_parallel_size == 1
    expert_exchanges = (layers - 1) * scatters
    llm.collective_rpc("count_steps")
    run_engine(llm, make_prompts([130]), new_tokens=6, prompt_logprobs=False)
    for steps in llm.collective_rpc("counted_steps"):
        steady = steps[2:5]
        assert {sync for _, syncs in steady for sync in syncs} <= {"event"}
        assert sum(len(syncs) for _, syncs in steps) <= len(steps)
        for launches, _ in steady:
            assert launches["topk"] >= layers
            assert launches.get("alltoall_base_", 0) == attention_exchanges + expert_exchanges
