import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.data.vectors import upstream_cases
from tests.ut.steps import int32, seeded
from vllm_ascend_sfa.cache.batch import paged_slots, request_of_tokens
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout

dcp_sizes = st.sampled_from([1, 2, 3, 4, 8, 16])
interleaves = st.sampled_from([1, 2, 16, 128])


def test_tokens_skip_empty_requests_and_end_in_padding():
    assert request_of_tokens(int32([0, 2, 2, 5, 5]), 7).tolist() == [1, 1, 3, 3, 3, -1, -1]


def test_padding_has_no_slot_whatever_its_position():
    requests, positions = int32([0, 1, -1, -1, 1]), int32([5, 2, 3, 999_999, -1])
    slots = paged_slots(int32([[5, 2], [7, 9]]), 4, requests, positions)
    assert slots.tolist() == [9, 30, -1, -1, -1]


def test_replicated_layout_of_a_small_request():
    layout, table = ReplicatedLayout(block_size=4, dcp_size=2), int32([[5, 2]])
    layout.expand_table(table, out := table.new_empty(1, 2, 2))
    assert out.tolist() == [[[10, 11], [4, 5]]]


@upstream_cases("topk_remap")
def test_local_picks_match_upstream(inputs, outputs):
    layout = ShardedLayout(384, inputs["dcp_size"], inputs["interleave"])
    for rank, expected in enumerate(outputs["local"]):
        picks = layout.local_picks(int32(inputs["topk"]), rank)
        assert (picks.dtype, picks.tolist()) == (torch.int32, expected)


@seeded
@given(dcp_sizes, interleaves, st.lists(st.integers(-1, 600) | st.integers(0, 2**30), min_size=1))
def test_local_picks_keep_the_owned_positions_in_order(dcp_size, interleave, picks):
    layout = ShardedLayout(128, dcp_size, interleave)
    for rank in range(dcp_size):
        owned = [p for p in picks if p >= 0 and formulas.owner(p, dcp_size, interleave) == rank]
        expected = [formulas.local(p, dcp_size, interleave) for p in owned]
        expected += [-1] * (len(picks) - len(owned))
        assert layout.local_picks(int32([picks]), rank).tolist() == [expected]


@pytest.mark.parametrize("dcp_size", [1, 3, 16])
@pytest.mark.parametrize("interleave", [1, 4, 16])
def test_gathered_shards_come_back_in_position_order(dcp_size, interleave):
    positions = torch.arange(dcp_size * 2 * 16)
    shards = torch.full((dcp_size, 2 * 16), -1)
    place = (positions, dcp_size, interleave)
    shards[formulas.owner(*place), formulas.local(*place)] = positions

    ordered = ShardedLayout(16, dcp_size, interleave).in_position_order(shards.view(-1, 2, 16, 1))
    assert torch.equal(ordered, positions.view(-1, 16, 1))
