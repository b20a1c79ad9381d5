"""Counts and sizes, in layouts simple enough to work out by hand."""

import pytest

from tests.launch import describe_model
from vllm_ascend_sfa.tools.plan.card import Card
from vllm_ascend_sfa.tools.plan.output import as_json
from vllm_ascend_sfa.tools.plan.sizing import make_plan

HIDDEN, EXPERT_WIDTH, EXPERTS, TOP_K, PICKS = 7168, 2048, 256, 8, 2048
ROW, ROUNDED_ROW, CACHE_ROW = 2 * HIDDEN, HIDDEN + 4, 1152


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v32")
    describe_model(folder, "deepseek-v3.2", "v32-w8a8", num_hidden_layers=4)
    sizes = "-ep --max-model-len 8192 --max-num-batched-tokens 8192 --max-num-seqs 32"
    return lambda flags: make_plan([str(folder), *f"{sizes} {flags}".split()], Card.parse("A3"))


def test_tensor_parallelism_sums_twice_and_fetches_each_row_on_every_rank(plan):
    planned = plan("-tp 8 --additional-config.enable_dsa_cp false")
    for step in (planned.prefill, planned.decode):
        # A sum on a ring passes a row on twice between 7 pairs of ranks.
        assert step.sent_bytes == 2 * 2 * 7 * ROW
        assert (step.cache_rows_per_pick, step.cache_bytes_read) == (8, 8 * PICKS * CACHE_ROW)


def test_a_split_prefill_and_a_decode_under_dcp_fetch_each_row_once(plan):
    planned = plan("-tp 8 -dcp 8 --additional-config.enable_dsa_cp true")
    assert planned.prefill.cache_rows_per_pick == planned.decode.cache_rows_per_pick == 1


def test_32_engines_send_a_token_only_to_its_experts(plan):
    planned = plan("-dp 32")
    routed = TOP_K * (ROUNDED_ROW + ROW) * 31 / 32
    assert planned.decode.sent_bytes == pytest.approx(routed, abs=1)
    # Its 8 experts are among the 16 ranks of 4 groups, and some share a rank.
    visited = 16 * (1 - (15 / 16) ** TOP_K)
    assert planned.prefill.sent_bytes == pytest.approx(routed * visited / TOP_K, rel=0.04)


def test_a_decode_reads_only_the_experts_that_it_picks(plan):
    one, many = (plan(f"--max-num-seqs {requests}").decode for requests in (1, 1024))
    unpicked = many.weight_bytes_read * many.tokens - one.weight_bytes_read
    assert unpicked == pytest.approx((EXPERTS - TOP_K) * 3 * HIDDEN * EXPERT_WIDTH, rel=0.01)


def test_the_graphs_have_room_for_every_token_to_pick_one_ranks_experts(plan):
    profile = plan("-dp 32").profile
    assert profile.graphs - profile.workspace >= 32 * 32 * TOP_K * (ROUNDED_ROW + ROW)


def test_the_allowance_and_the_note_follow_hccl_buffsize(plan, monkeypatch):
    def planned(megabytes):
        monkeypatch.setenv("HCCL_BUFFSIZE", str(megabytes))
        return plan("-dp 32 --max-num-seqs 512")

    def says_too_small(plan):
        return any("HCCL_BUFFSIZE must be" in note for note in as_json(plan)["notes"])

    small, large = planned(600), planned(4000)
    # DP's communicator, the experts' and the one for dispatching, each of which takes two buffers.
    assert small.allowance.hccl == 3 * 2 * 600 << 20
    assert says_too_small(small) and not says_too_small(large)
