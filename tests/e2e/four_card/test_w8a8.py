"""The two four-card runs on the checkpoint that vllm-ascend runs them on: V3.2 in W8A8."""

import pytest

from tests.checkpoints import write_checkpoint
from tests.e2e.engines import engine
from tests.e2e.four_card.runs import DP2_TP2_DCP2, TP2_PCP2_DCP4
from tests.e2e.quantised import (
    assert_drafts_match_dequantised,
    assert_matches_dequantised,
    proposals_along,
)
from tests.e2e.token_split import assert_splits, split

AS_UPSTREAM = {"quantization": "ascend", "dtype": "bfloat16"}


@pytest.fixture
def w8a8(checkpoint, tmp_path):
    return lambda **model: write_checkpoint(checkpoint(**model), tmp_path, "v32-w8a8")


def test_dp2_tp2_dcp2_with_dsa_cp_both_int8_caches_and_mtp(w8a8):
    written = w8a8(mtp=True)
    # Real prefills are large enough for the all-to-all, in which the shared expert is gathered.
    options = DP2_TP2_DCP2 | split(expert_exchange="all_to_all")
    with engine(written.directory, **options, **AS_UPSTREAM) as llm:
        llm.collective_rpc("record_drafts")
        with assert_splits(llm):
            recordings = assert_matches_dequantised(llm, written)
        assert_drafts_match_dequantised(llm, written, proposals_along(llm, recordings))


def test_tp2_pcp2_dcp4_with_graphs(w8a8):
    written = w8a8()
    with engine(written.directory, **TP2_PCP2_DCP4, **AS_UPSTREAM) as llm:
        assert_matches_dequantised(llm, written)
