"""DP ranks with unequal work, or none, share their experts."""

from collections import Counter

import pytest
from vllm import SamplingParams

from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import ON_CPU, assert_matches_transformers, engine, layout, mtp, replays
from tests.e2e.expert_ranks import exchange, ways_taken
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

# With the hint for the experts' exchange, and the way that decodes then take.
LAYOUTS = {
    "dp2-ep": (layout(dp=2, ep=True), "dispatch", "dispatched" if ON_CPU else "gathered"),
    "dp2-pcp2-ep": (layout(dp=2, pcp=2, ep=True), "all_to_all", "gathered"),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def llm(request, checkpoint):
    options, hint, way_of_decodes = LAYOUTS[request.param]
    with engine(checkpoint(mtp=True), **options, **exchange(hint), **mtp()) as running:
        running.way_of_decodes = way_of_decodes
        yield running


def test_ranks_draw_different_seeds_for_requests_that_have_none(llm):
    """First, while both ranks have drawn equally often."""
    llm.ranks = [0, 1]
    prompts = [{"prompt_token_ids": make_prompts([140])[0]}] * 8
    outputs = llm.generate(prompts, SamplingParams(temperature=2, max_tokens=6, ignore_eos=True))
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 8


def test_uneven_ranks_draft_and_answer_as_one_rank_does(llm):
    llm.ranks = [0, 1, 1]
    assert_drafts_match_reference(llm, run_with_drafts(llm))
    assert replays(llm) > 0
    assert min(draft_replays(llm)) > 0
    assert set(ways_taken(llm)) == {llm.way_of_decodes, "all_to_all"}


def test_each_token_gets_its_own_experts_output(llm):
    llm.ranks = [0, 1]
    assert_matches_transformers(llm, make_prompts([5, 11]), new_tokens=4)


def test_an_idle_rank_keeps_step_and_writes_nothing(llm):
    llm.ranks = [1]
    assert_matches_transformers(llm, make_prompts([140]), new_tokens=6)
    before, ways_before = llm.collective_rpc("cache_digest"), ways_taken(llm)

    llm.ranks = [0]
    assert_matches_transformers(llm, make_prompts([300], seed=1))
    after = llm.collective_rpc("cache_digest")
    idle = slice(len(after) // 2, None)
    assert after[idle] == before[idle]
    assert after[0] != before[0]
    assert (ways_taken(llm) - ways_before)["all_to_all"] > 0


def test_a_step_of_one_token_reaches_every_tp_rank(checkpoint):
    """vLLM's sequence-parallel MoE would leave all TP ranks but the first with a padding row."""
    with engine(checkpoint(), **layout(dp=2, tp=2, ep=True)) as llm:
        llm.ranks = [0]
        for prompt in make_prompts([1, 140]):
            before = Counter(llm.collective_rpc("collectives_by_group")[0])
            assert_matches_transformers(llm, [prompt], new_tokens=6)
            made = Counter(llm.collective_rpc("collectives_by_group")[0]) - before
            # Small steps take two sums over all ranks a layer. Only a long prefill is gathered.
            assert made["ep"] > 0 and (made["dp"] > 0) == (len(prompt) > 1)
        assert replays(llm) > 0
