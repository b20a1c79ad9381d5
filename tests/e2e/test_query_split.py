"""`enable_dsa_cp` changes who selects, and not what is selected."""

from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import engine, layout, mtp
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


def test_four_ranks_share_token_counts_that_they_do_not_divide(checkpoint):
    """Three requests pad the graph of four, and a lone one leaves three ranks without queries."""
    options = layout(tp=4, dcp=2) | mtp() | {"additional_config": {"enable_dsa_cp": True}}
    with engine(checkpoint(mtp=True), max_num_batched_tokens=199, **options) as llm:
        assert_drafts_match_reference(llm, run_with_drafts(llm, make_prompts([3, 101, 110, 331])))
        assert min(draft_replays(llm)) > 0
