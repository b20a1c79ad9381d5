"""One engine with a small pool of its own: what it stores, and all that can go wrong there."""

import hashlib
import pickle
from functools import partial

import pytest
from vllm import SamplingParams, TokensPrompt

from tests.e2e.engines import ON_CPU, assert_matches_transformers, engine
from tests.e2e.offload import counter
from tests.servers import wait_for
from tests.transfer.pools import empty_the_device, hits_of, pool, with_pool
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

pytestmark = pytest.mark.skipif(not ON_CPU, reason="only the CPU runs in fp32")

# Three layers, each with 512 + 64 main values and 128 of the indexer, in fp32.
BLOCK_BYTES = 128 * 3 * (512 + 64 + 128) * 4
POOL_BYTES = 16 * 2**20


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), POOL_BYTES) as running:
        yield running


@pytest.fixture(scope="module")
def llm(running, checkpoint):
    options = with_pool(kv_load_failure_policy="recompute")
    with engine(checkpoint(), enforce_eager=True, **options) as llm:
        yield llm
        empty_the_device(llm)


def hits(llm, prompts, prompt_logprobs=False):
    check = partial(assert_matches_transformers, llm, prompts, prompt_logprobs=prompt_logprobs)
    return hits_of(llm, check)


def prefill(llm, prompts, **fields):
    once = SamplingParams(max_tokens=1, detokenize=False)
    llm.generate([TokensPrompt(prompt_token_ids=each, **fields) for each in prompts], once)


def keys(llm, running):
    """Once the engine has stored all that it will."""
    assert wait_for(llm.reset_prefix_cache, 60)
    return running.keys()


def test_a_block_is_stored_in_format_version_1(llm, running):
    """As docs/pool.md describes it. This runs first, so the prompt has the first block."""
    (prompt,) = make_prompts([130])
    prefill(llm, [prompt])
    (key,) = keys(llm, running)

    def sha256(value):
        return hashlib.sha256(pickle.dumps(value, 5)).digest()

    block_hash = sha256((sha256("vllm-none-hash"), tuple(prompt[:128]), None)).hex()
    assert key.startswith("sfa1:deepseek_v32:float32:block128:dcp1x1:")
    assert key.endswith(f"@tp_rank:0@pcp0@dcp0@pp_rank:0@group:0@{block_hash}")
    layers = [
        f"model.layers.{layer}.self_attn.{cache}"
        for layer in range(3)
        for cache in ("indexer.k_cache", "attn")
    ]
    (value,) = llm.collective_rpc("pool_value", args=(key,))
    assert len(value) == BLOCK_BYTES
    assert [value] == llm.collective_rpc("block_bytes", args=(layers, 1))


def test_prompt_logprobs_and_another_salt_do_not_use_the_pool(llm):
    prompts = make_prompts([300], seed=1)
    assert [hits(llm, prompts), hits(llm, prompts)] == [0, 256]
    assert hits(llm, prompts, prompt_logprobs=True) == 0
    assert hits_of(llm, partial(prefill, llm, prompts, cache_salt="a")) == 0


def test_a_block_that_is_lost_after_the_lookup_is_recomputed(llm):
    prompts = make_prompts([300], seed=2)
    prefill(llm, prompts)
    llm.collective_rpc("lose_the_next_load")
    assert hits(llm, prompts) == 256
    assert counter("mooncake_store_operation_failed_keys") == 1


def test_a_full_pool_loses_blocks_and_no_answer(llm, running):
    prompts = make_prompts([520] * 8, seed=3)
    assert 8 * 4 * BLOCK_BYTES > 2 * POOL_BYTES
    prefill(llm, prompts)
    assert 0 < len(keys(llm, running)) <= POOL_BYTES // BLOCK_BYTES
    assert hits(llm, [prompts[0], prompts[-1]]) < 2 * 512


def test_an_engine_serves_without_its_master_and_rejoins_the_next(llm, running):
    prompts = make_prompts([300], seed=4)
    prefill(llm, prompts)
    empty_the_device(llm)
    running.kill_master()
    assert hits(llm, prompts) == 0
    running.start_master()
    assert wait_for(lambda: hits(llm, prompts) == 256, 120)
