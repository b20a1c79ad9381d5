"""Splitting a prefill by token changes who computes, and not what is computed."""

from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import assert_matches_transformers, engine, layout, mtp, replays
from tests.e2e.token_split import assert_splits, split
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


def test_four_ranks_share_token_counts_that_they_do_not_divide(checkpoint):
    """Five tokens leave the last rank none, and six that join three decodes are the fewer."""
    options = layout(tp=4, dcp=2) | mtp() | split()
    with engine(checkpoint(mtp=True), max_num_batched_tokens=199, **options) as llm:
        with assert_splits(llm) as steps:
            assert_matches_transformers(llm, make_prompts([5]))
            prompts = make_prompts([3, 101, 110, 331, 6])
            assert_drafts_match_reference(llm, run_with_drafts(llm, prompts))
        assert {(5, False), (199, True), (18, True)} <= {*steps}
        assert min(draft_replays(llm)) > 0


def test_picks_pass_between_stages_and_draft_steps(checkpoint, monkeypatch):
    """The second stage starts on a layer that reuses picks, and cuts them to its window."""
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,2")
    options = layout(tp=2, pp=2) | mtp(index_share_for_mtp_iteration=True)
    options |= split(max_attention_window=[0, 0, 140, 0, 0])
    with engine(checkpoint("glm_moe_dsa", mtp=True), max_num_batched_tokens=199, **options) as llm:
        with assert_splits(llm):
            run = run_with_drafts(llm, make_prompts([7, 101, 331]))
        assert_drafts_match_reference(llm, run, share_topk=True)
        assert replays(llm) > 0


def test_pcp_ranks_split_their_parts_and_send_them_to_the_experts(checkpoint):
    """Here a rank runs the whole shared expert on its own tokens."""
    options = layout(tp=2, pcp=2, dcp=4, ep=True) | split(expert_exchange="all_to_all")
    with engine(checkpoint(), **options) as llm:
        with assert_splits(llm) as steps:
            assert_matches_transformers(llm, make_prompts([3, 101, 331, 530]))
        assert any(with_decodes for _, with_decodes in steps)


def test_in_fp16_the_split_residual_is_scaled_as_the_whole_one(checkpoint):
    """Decodes are not split, and read the cache rows that split steps have stored."""
    with (
        engine(checkpoint(), dtype="float16", enforce_eager=True, **layout(tp=2), **split()) as llm,
        assert_splits(llm),
    ):
        assert_matches_transformers(llm, make_prompts([7, 150]))
