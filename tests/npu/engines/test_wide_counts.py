"""One layer's bytes and rows at 16 to 128 ranks, as `benchmarks/wide.py` counts them."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks/wide.py"
TOP_K = 8


@pytest.fixture(scope="module")
def steps():
    command = [sys.executable, SCRIPT, "--json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = json.loads(output.splitlines()[-1])["rows"]
    return {(row["layout"], row["phase"], row["routing"]): row for row in rows}


def sent_per_routed_byte(step):
    return sum(step["sent"].values()) / step["routed_bytes"]


def test_a_prefill_at_dp8_tp4_sends_at_most_1_75_times_its_routed_rows(steps):
    assert sent_per_routed_byte(steps["dp8_tp4", "prefill", "even"]) <= 1.75


@pytest.mark.parametrize(("layout", "ranks"), [("dp32", 32), ("dp128", 128)])
def test_a_decode_sends_its_routed_rows_and_at_most_a_tenth_more(steps, layout, ranks):
    assert (ranks - 1) / ranks <= sent_per_routed_byte(steps[layout, "decode", "even"]) <= 1.1


def test_a_prefill_sends_a_token_once_to_each_other_rank_that_holds_an_expert_of_it(steps):
    apart, even = (steps["dp32", "prefill", routing] for routing in ("apart", "even"))
    assert 31 / 32 <= sent_per_routed_byte(apart) <= 1
    misses_a_rank = math.comb(256 - 256 // 32, TOP_K) / math.comb(256, TOP_K)
    assert sent_per_routed_byte(even) == pytest.approx(31 * (1 - misses_a_rank) / TOP_K, rel=0.02)


@pytest.mark.parametrize("layout", ["dp2_tp8", "tp16_dcp16", "dp8_tp4", "pcp4_tp8", "dp4_tp16"])
def test_a_tp_group_fetches_each_picked_row_once(steps, layout):
    assert steps[layout, "prefill", "even"]["rows_per_pick"] == 1


def test_gathering_without_the_split_sends_every_token_to_every_engine(steps):
    """The counts of the plainest way, which can be worked out by hand."""
    step, tokens, hidden = steps["dp8_tp4_gather", "prefill", "even"], 4096, 6144
    scale_and_routes = 4 + 2 * 4 * TOP_K
    assert step["sent"] == {
        "all_gather": 7 * tokens * (hidden + scale_and_routes),
        "reduce_scatter": 7 * tokens * 2 * hidden,
        "all_reduce": 2 * (2 * 3 / 4) * tokens * 2 * hidden,
    }
    assert step["routed_bytes"] == tokens / 4 * TOP_K * (hidden + 2 * hidden)
    assert step["rows_per_pick"] == 4
    assert step["expert_rows"] == 32 * step["rows_routed_here"]


def test_a_block_that_prefills_share_is_gathered_once(steps):
    step = steps["tp16_dcp16", "prefill", "even"]
    assert (step["prompts"], step["gathers_per_shared_block"]) == (8, 1)


@pytest.mark.parametrize("routing", ["even", "skewed", "same"])
@pytest.mark.parametrize("layout", ["dp8_tp4", "dp32"])
def test_a_prefills_experts_get_their_own_rows_and_no_others(steps, layout, routing):
    step = steps[layout, "prefill", routing]
    assert step["expert_rows"] == step["rows_routed_here"]


@pytest.mark.parametrize("layout", ["dp8_tp4", "dp32"])
def test_memory_stays_bounded_when_every_token_picks_the_same_experts(steps, layout):
    even, same = (steps[layout, "prefill", routing] for routing in ("even", "same"))
    assert same["expert_rows"] == 32 * even["expert_rows"]
    assert same["most_expert_rows"] <= 1.25 * even["most_expert_rows"]
    assert same["peak_bytes"] <= 1.5 * even["peak_bytes"]


def test_the_host_reads_once_in_a_layer_that_has_an_uneven_exchange_and_else_never(steps):
    without = "tp16_dcp16", "dp8_tp4_gather"
    for (layout, phase, _), step in steps.items():
        assert step["host_reads"] == (phase == "prefill" and layout not in without)


def test_plans_formulas_give_the_counts_of_an_even_routing(steps):
    """They are averages, and the counted routing is one draw."""
    for name, step in steps.items():
        if step["routing"] == "even":
            planned = step["planned"]
            assert planned["sent"] == pytest.approx(sum(step["sent"].values()), rel=0.02), name
            assert planned.get("rows_per_pick") == step.get("rows_per_pick"), name


def test_plan_has_room_for_a_prefill_with_any_routing(steps):
    for name, step in steps.items():
        if step["phase"] == "prefill":
            assert step["peak_bytes"] <= step["planned"]["peak_bytes"], name


@pytest.mark.parametrize("layout", ["dp8_tp4", "dp32"])
def test_plan_asks_for_at_most_1_3_times_the_peak_of_a_skewed_prefill(steps, layout):
    step = steps[layout, "prefill", "skewed"]
    assert step["planned"]["peak_bytes"] <= 1.3 * step["peak_bytes"]
