"""Two address spaces on two ranks, and controls that show the comparison notices a mix-up."""

import pytest
from vllm import SamplingParams

from tests.e2e.engines import TOP_K, assert_matches_transformers, engine, judge, layout
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, run_engine

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


@pytest.fixture(scope="module")
def llm(checkpoint):
    parallel = layout(tp=2, dcp=2, interleave=128)
    options = {"max_num_batched_tokens": 100, "enable_prefix_caching": False}
    with engine(checkpoint(), **parallel, **options) as running:
        yield running


def test_every_rank_holds_every_indexer_key(llm):
    # Requests that end at different times return their blocks to the pool out of order.
    llm.generate([{"prompt_token_ids": p} for p in make_prompts([270, 9])], use_tqdm=False)
    llm.collective_rpc("poison_caches")
    llm.collective_rpc("record_picks")
    llm.generate({"prompt_token_ids": make_prompts([300])[0]}, ONE_TOKEN, use_tqdm=False)

    picks = llm.collective_rpc("recorded_picks")
    assert picks[0] == picks[1]
    for rows in picks[0].values():
        assert [len(set(row) - {-1}) for row in rows] == [min(p + 1, TOP_K) for p in range(300)]
    keys = llm.collective_rpc("written_rows", args=("indexer",))
    assert len(keys[0]) == 300
    assert keys[0] == keys[1]
    assert [len(rank) for rank in llm.collective_rpc("written_rows", args=("main",))] == [172, 128]


@pytest.mark.parametrize("fault", ["dcp_local_slots", "fresh_tensor"])
def test_control_a_faulty_indexer_builder_is_noticed(llm, fault):
    prompts = make_prompts([280])
    llm.collective_rpc("plant_fault", args=(fault,))
    try:
        faulty = run_engine(llm, prompts)
    finally:
        llm.collective_rpc("plant_fault", args=(None,))
    assert not judge(llm, faulty).passed
    assert_matches_transformers(llm, prompts)
