"""Four ranks with many features at once, at contexts past the top-k."""

from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import INT8_CACHES, assert_matches_transformers, engine, layout, mtp, replays
from tests.e2e.four_card.runs import DP2_TP2_DCP2, TP2_PCP2_DCP4


def test_dp2_tp2_dcp2_with_dsa_cp_both_int8_caches_and_mtp(checkpoint):
    with engine(checkpoint(mtp=True), **DP2_TP2_DCP2) as llm:
        assert_drafts_match_reference(llm, run_with_drafts(llm))
        assert replays(llm) > 0


def test_tp2_pcp2_dcp4_with_graphs(checkpoint):
    with engine(checkpoint(), **TP2_PCP2_DCP4) as llm:
        assert_matches_transformers(llm)
        assert replays(llm) > 0


def test_pcp_dcp_mtp_both_int8_caches_and_graphs_together(checkpoint):
    options = layout(tp=2, pcp=2, dcp=4, ep=True) | INT8_CACHES | mtp()
    with engine(checkpoint("glm_moe_dsa", mtp=True), **options) as llm:
        assert_drafts_match_reference(llm, run_with_drafts(llm))
        assert replays(llm) > 0
        assert min(draft_replays(llm)) > 0
