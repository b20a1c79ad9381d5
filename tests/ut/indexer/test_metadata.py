from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.data.vectors import upstream_cases
from tests.ut.ranks import Rank, pcp_ranks
from tests.ut.steps import Step, seeded, shuffled_table
from vllm_ascend_sfa.device.cpu import CpuGraph

# (queries, earlier positions) of each request
batches = st.lists(st.tuples(st.integers(1, 20), st.integers(0, 70)), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def config(make_config):
    return cache(lambda pcp_size=1: make_config(prefill_context_parallel_size=pcp_size))


@upstream_cases("replicated", "builder")
def test_table_and_slots_match_upstream(config, inputs, outputs):
    step = Step.recorded(inputs)
    block_size, dcp_size = inputs["kernel_block_size"], inputs["dcp_size"]
    for dcp_rank in range(dcp_size):
        rank = Rank(config(), len(step.table[0]), block_size, dcp_size, block_size, dcp_rank)
        common = rank.prepare(step).replace(
            positions=torch.tensor(inputs["positions"]),
            num_actual_tokens=inputs["num_actual_tokens"],
        )
        built = rank.indexer.build(0, common)
        # Upstream leaves the padding without requests.
        real = slice(sum(map(bool, step.lengths)))
        assert built.batch.block_table[real].tolist() == outputs["block_table"][real]
        assert built.slots.tolist() == outputs["slot_mapping"]
        assert built.batch.key_lens[real].tolist() == inputs["seq_lens"][real]
        assert built.batch.query_ends[real].tolist() == inputs["query_start_loc"][1:][real]
        assert built.slots.dtype == built.batch.block_table.dtype == torch.int32


@upstream_cases("pcp_slots")
def test_pcp_ordered_slots_match_upstream(config, inputs, outputs):
    step, dcp_size = Step.recorded(inputs), inputs["dcp_size"]
    ranks = pcp_ranks(config(inputs["pcp_size"]), step, inputs["kernel_block_size"], dcp_size)
    for rank, segments in zip(ranks, outputs["segments"], strict=True):
        _, built = rank.build(step)
        assert built.slots.tolist() == outputs["pcp_slot_mapping"]
        assert built.batch.key_lens[: len(segments)].tolist() == [
            inputs["positions"][first] + length for _, first, length in segments
        ]
        assert built.batch.block_table[: len(segments)].tolist() == [
            formulas.replicated_table(step.table[request], dcp_size) for request, _, _ in segments
        ]


@seeded
@given(st.lists(batches, min_size=2, max_size=2), st.sampled_from([1, 2, 3, 8]), st.integers(0, 3))
def test_successive_steps_follow_the_formulas(config, steps, dcp_size, padding):
    rank = Rank(config(), 23, block_size=4, dcp_size=dcp_size, dcp_rank=dcp_size - 1)
    for seed, requests in enumerate(steps):
        table = shuffled_table(len(requests), 23, seed)
        step = Step([(new, old + new) for new, old in requests], table, padding)
        _, built = rank.build(step)

        assert built.slots.tolist() == step.indexer_slots(4, dcp_size) + [-1] * padding
        covering = Step(step.requests + [(padding, padding)] * bool(padding), table)
        assert (built.runs, built.context_bounds) == covering.runs_and_bounds()
        for row, blocks, length in zip(built.batch.block_table, table, step.lengths, strict=False):
            live = -(-length // 4)
            assert row[:live].tolist() == formulas.replicated_table(blocks, dcp_size)[:live]


@pytest.mark.parametrize("decodes", [[], [(1, 700), (1, 9)]])
def test_a_chunk_is_not_scored_against_the_context_of_an_equally_long_one(config, decodes):
    """PCP and `enable_dsa_cp` give a rank just such a pair: an early chunk and a late one."""
    step = Step([*decodes, (100, 100), (100, 800)], shuffled_table(len(decodes) + 2, 9))
    _, built = Rank(config(), 9).build(step)
    expected = [((2, 1), 700)] * bool(decodes) + [((1, 100), 100), ((1, 100), 800)]
    assert list(zip(built.runs, built.context_bounds, strict=True)) == expected


def test_the_main_caches_slots_are_not_needed(config):
    rank = Rank(config(), 2, block_size=4, dcp_size=2)
    common = rank.prepare(Step([(8, 10)], [[5, 2]])).replace(slot_mapping=None)
    assert rank.indexer.build(0, common).slots.tolist() == [42, 43, 44, 45, 46, 47, 16, 17]


def test_graph_updates_follow_the_last_step_down_as_well_as_up(config):
    rank = Rank(config(), 9)
    for lengths in ([1000, 3], [5, 70]):
        rank.build(Step([*((1, n) for n in lengths), (0, 0)], shuffled_table(3, 9), padding=1))
        assert rank.indexer.graph_updates() == {"context_bounds": [max(lengths)]}


@pytest.mark.parametrize("dcp_size", [1, 2])
def test_a_graph_of_draft_steps_follows_each_ones_positions(config, dcp_size):
    """Captured on an idle batch, and replayed on one whose first request enters a new page."""
    rank, table, page = Rank(config(), 2, 4, dcp_size), shuffled_table(3, 2), 4 * dcp_size
    common = rank.prepare(Step([(1, 1)] * 3, [[0, 0]] * 3))
    captured, graph = rank.indexer.build(0, common), CpuGraph({})
    seen = torch.empty(3, 3, dtype=torch.int32)
    with graph.capture():
        for slots in seen:
            rank.indexer.update_draft_decode_metadata(captured)
            slots.copy_(captured.slots)
            common.positions.add_(1)

    steps = [Step([(1, page + n), (1, 2 + n), (0, 0)], table, padding=1) for n in range(3)]
    rank.build(steps[0])
    graph.replay([])
    assert seen.tolist() == [[*step.indexer_slots(4, dcp_size), -1] for step in steps]
