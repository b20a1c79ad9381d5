"""DP ranks with unequal work, or none, shard the LM head and the embedding."""

import pytest

from tests.checkpoints import FLOAT, write_checkpoint
from tests.e2e.drafts import (
    CROSSING_PROMPTS,
    assert_drafts_match_reference,
    draft_replays,
    run_with_drafts,
)
from tests.e2e.engines import (
    ON_CPU,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    mtp,
    replays,
)
from tests.e2e.quantised import assert_drafts_match_dequantised, proposals_along
from vllm_ascend_sfa.tools.comparison.compare import compare
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, run_engine


def sharded(head, embedding):
    sizes = {"lmhead_tensor_parallel_size": head, "embedding_tensor_parallel_size": embedding}
    return {
        "additional_config": {"finegrained_tp_config": sizes},
        "worker_extension_cls": "tests.e2e.vocabulary_probes.VocabularyProbes",
    }


ENGINES = {
    # Two groups share a head each, and one of them is often wholly idle.
    "dp4": layout(dp=4, ep=True) | sharded(2, 4) | mtp(),
    "dp2-tp2": layout(dp=2, tp=2, ep=True) | sharded(2, 2) | mtp(),
}
MORE_ENGINES = {
    # Neither 512 tokens nor 192 columns divide. vllm-ascend deploys eager drafts after graphs.
    "dp5-eager-draft": layout(dp=5, ep=True) | sharded(5, 5) | mtp(enforce_eager=True),
    "dp2-pcp2": layout(dp=2, pcp=2, ep=True) | sharded(2, 2) | mtp(),
}


def assert_ranks_hold_their_shares(llm):
    config = config_of(llm)
    asked = config.additional_config
    model, tp = config.model_config.hf_config, config.parallel_config.tensor_parallel_size
    ranks = llm.collective_rpc("table_sizes")
    for name, size in (each for tables in ranks for each in tables.items()):
        shards = asked.head_dp_shards if "head" in name else asked.embedding_dp_shards
        share = model.vocab_size * model.hidden_size / (shards * tp)
        assert shards > 1 and share <= size <= 1.15 * share, name
    assert all(ranks)


def assert_uneven_ranks_answer_as_one_rank_does(llm):
    """With the prompts' logprobs, so that some ranks score while others decode or idle."""
    config = config_of(llm)
    assert_ranks_hold_their_shares(llm)
    llm.ranks = [0, 1, 1, 1, config.parallel_config.data_parallel_size - 1]
    assert_drafts_match_reference(llm, run_with_drafts(llm))
    assert replays(llm) > 0
    assert (min(draft_replays(llm)) > 0) != bool(config.speculative_config.enforce_eager)


@pytest.mark.parametrize("name", MORE_ENGINES)
def test_more_layouts(checkpoint, name):
    with engine(checkpoint(mtp=True), **MORE_ENGINES[name]) as llm:
        assert_uneven_ranks_answer_as_one_rank_does(llm)


@pytest.mark.skipif(not ON_CPU, reason="exact only in fp32, which needs the CPU")
def test_a_draft_with_a_head_and_an_embedding_of_its_own(checkpoint, tmp_path):
    """QuaRot gives it the head, and a pipeline the embedding. Neither changes a result."""
    source = checkpoint("glm_moe_dsa", mtp=True)
    written = write_checkpoint(source, tmp_path, {"*": FLOAT}, quarot=True)
    with engine(written.directory, **layout(dp=2, pp=2, ep=True), **sharded(2, 2), **mtp()) as llm:
        assert_ranks_hold_their_shares(llm)
        assert [len(tables) for tables in llm.collective_rpc("table_sizes")] == [1, 3, 1, 3]
        llm.collective_rpc("record_drafts")
        recordings = run_engine(llm, CROSSING_PROMPTS)
        assert_drafts_match_dequantised(llm, written, proposals_along(llm, recordings))
        assert min(draft_replays(llm)) > 0
    report = compare(source, recordings)
    assert report.passed, f"\n{report}"


@pytest.fixture(scope="module", params=ENGINES)
def llm(request, checkpoint):
    with engine(checkpoint(mtp=True), **ENGINES[request.param]) as running:
        yield running


def test_uneven_ranks_score_prompts_and_draft(llm):
    assert_uneven_ranks_answer_as_one_rank_does(llm)


def test_idle_ranks_help_to_score_a_prompt_whose_last_chunk_is_one_token(llm):
    """vLLM would run that chunk as a decode, in which the others expect no scoring."""
    llm.ranks = [1]
    budget = config_of(llm).scheduler_config.max_num_batched_tokens
    assert_matches_transformers(llm, make_prompts([budget + 1]), new_tokens=2)


def test_the_hosts_ask_each_other_once_in_a_prefill_and_never_in_a_decode(llm):
    llm.ranks = [0]
    llm.collective_rpc("count_host_questions")
    assert_matches_transformers(llm, make_prompts([140], seed=2), prompt_logprobs=False)
    assert max(llm.collective_rpc("host_questions")) == 1


def test_a_reload_gives_each_rank_its_own_share(llm):
    llm.ranks = [0, 1]
    llm.collective_rpc("erase_tables")
    llm.collective_rpc("reload_weights", args=(None, config_of(llm).model_config.model))
    assert_matches_transformers(llm, make_prompts([5, 140], seed=3), new_tokens=4)
