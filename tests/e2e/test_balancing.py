"""Experts move between ranks while requests are served, and the answers stay transformers'."""

import pytest

from tests.checkpoints import write_checkpoint
from tests.e2e.balancing import (
    HOT,
    balancing,
    imbalance,
    placements,
    rearranging,
    recorded_loads,
    rows_of_three_answers,
    skewed,
    stored_experts,
)
from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import DRAFT_STEPS, assert_matches_transformers, engine, layout, mtp, replays
from tests.e2e.quantised import assert_matches_dequantised
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

PROMPTS = make_prompts([140, 9, 101])
TARGET, DRAFT = "model.layers.1.mlp.experts", "model.layers.3.mlp.experts"


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return skewed(checkpoint(mtp=True), tmp_path_factory.mktemp("skewed") / "model")


def test_hot_experts_are_shared_out_under_dp_tp_and_mtp(model):
    options = balancing(num_redundant_experts=4, draft_num_redundant_experts=8)
    with engine(model, **layout(dp=2, tp=2, ep=True), **mtp(), **options) as llm:
        experts = stored_experts(llm)
        assert all(len(copies) == 1 for copies in experts.values())
        assert_matches_transformers(llm, PROMPTS, new_tokens=4)
        before, first = recorded_loads(llm), placements(llm)[0]
        assert [len(first[TARGET]), len(first[DRAFT])] == [20, 24]

        llm.ranks = [1]  # the other engine has no request, and must still give and take experts
        with rearranging(llm, every=1, random_loads=True):
            assert_drafts_match_reference(llm, run_with_drafts(llm, PROMPTS))
        assert replays(llm) > 0 and min(draft_replays(llm)) > 0
        assert min(llm.collective_rpc("moved_layers")) > 2 * len(first)
        assert all({"pooled", "gathered"} <= set(each) for each in llm.collective_rpc("ways"))

        llm.ranks = [0, 1, 1]
        with rearranging(llm, every=2):
            assert_matches_transformers(llm, make_prompts([130], seed=2), new_tokens=6)
        assert_matches_transformers(llm, make_prompts([140, 9, 101], seed=1), new_tokens=4)
        after, (last, *others) = recorded_loads(llm), placements(llm)
        assert all(each == last for each in others) and stored_experts(llm) == experts
        for name, load in after.items():
            assert imbalance(load, 4) < 1.4 < 2 < imbalance(before[name], 4)
            for expert in HOT:
                shares = load[[held == expert for held in last[name]]]
                assert len(shares) > 1 and shares.min() > 0.8 * shares.max()

        # A reload must fill the slots as they are now.
        llm.collective_rpc("reload_weights")
        assert stored_experts(llm) == experts

        llm.ranks = [0]
        rows = rows_of_three_answers(llm, [5, 6, 7], new_tokens=6)
        decodes = (rows[TARGET] - 18) / (1 + DRAFT_STEPS)
        # The first draft step has the target's rows, and each later one a row for each request.
        assert rows[DRAFT] - rows[TARGET] == (DRAFT_STEPS - 1) * (3 + decodes)


def test_w4a8_moves_in_one_step_in_each_stage_under_pcp(checkpoint, tmp_path):
    source = skewed(checkpoint(), tmp_path / "skewed")
    written = write_checkpoint(source, tmp_path / "w4a8", "v32-w4a8")
    options = balancing(
        num_redundant_experts=18,  # so that a rank starts with two copies of an expert
        use_async=False,
        communicator="torch_gloo",
        log_balancedness=True,
        log_balancedness_interval=7,
    ) | {"enable_ep_weight_filter": True, "additional_config": {"expert_exchange": "dispatch"}}
    with engine(written.directory, **layout(pp=2, pcp=2, ep=True), **options) as llm:
        experts, first = stored_experts(llm), placements(llm)
        with rearranging(llm, every=3, random_loads=True):
            assert_matches_dequantised(llm, written)
        assert all(old != new for old, new in zip(first, placements(llm), strict=True))
        assert stored_experts(llm) == experts
        assert all({"dispatched", "all_to_all"} <= set(each) for each in llm.collective_rpc("ways"))
        # PCP ranks divide these prompts, with padding, and each has its own rows for decodes.
        rows = rows_of_three_answers(llm, [10, 11, 14], new_tokens=3)
        assert set(rows.values()) == {35 + 2 * 3 * 2}


def test_fp8_moves_with_no_redundant_expert_and_without_the_draft(model, tmp_path):
    written = write_checkpoint(model, tmp_path, "fp8")
    options = balancing(enable_migration_batching=True) | mtp(draft_enable_eplb=False)
    options["additional_config"] = {"enable_dsa_cp": True}
    with engine(written.directory, **layout(tp=2, ep=True), **options) as llm:
        experts, (first, _) = stored_experts(llm), placements(llm)
        assert DRAFT not in first
        with rearranging(llm, every=2, random_loads=True):
            assert_matches_dequantised(llm, written)
        llm.collective_rpc("reload_weights")
        assert placements(llm)[0] != first and stored_experts(llm) == experts
        # The TP ranks cannot divide this prefill evenly, and each of its rows counts once.
        assert rows_of_three_answers(llm, [50, 61, 70], new_tokens=1)[TARGET] == 181
