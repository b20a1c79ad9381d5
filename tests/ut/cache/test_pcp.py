"""Both builders on every rank of a PCP group."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.ranks import gathered_blocks, pcp_ranks
from tests.ut.steps import Step, seeded

BLOCK = 16


@pytest.fixture(scope="module")
def config(make_config):
    return cache(lambda pcp_size: make_config(prefill_context_parallel_size=pcp_size))


def check_step(config, step, dcp_size, interleave=1):
    """Each token is stored once, in its own slots, and sees exactly the keys up to itself."""
    ranks = pcp_ranks(config, step, BLOCK, dcp_size, interleave)
    built = [rank.build(step) for rank in ranks]
    # Ranks exchange their new rows unless all hold the same decodes.
    arriving = [t for rank in ranks for t in rank.held] if any(step.prefilling) else ranks[0].held

    def stored(slots):
        return sorted(pair for pair in zip(arriving, slots.tolist(), strict=True) if pair[1] != -1)

    for index, (rank, (attention, indexer)) in enumerate(zip(ranks, built, strict=True)):
        assert stored(indexer.slots) == list(enumerate(step.indexer_slots(BLOCK, dcp_size)))
        main = [
            formulas.main_slot(step.table[r], p, BLOCK, dcp_size, interleave, index % dcp_size)
            for r, p in step.tokens
        ]
        assert stored(attention.slots) == [pair for pair in enumerate(main) if pair[1] != -1]
        ends, lengths = indexer.batch.query_ends.tolist(), indexer.batch.key_lens.tolist()
        real = [step.tokens[last][1] + 1 for end in ends if (last := rank.held[end - 1]) >= 0]
        padding = rank.held.count(-1)
        assert lengths == real + [padding] * bool(padding) and ends[-1] == len(rank.held)

    # A rank that disagreed on these would join other collectives than its peers.
    plans = [(a.num_decode_tokens, gathered_blocks(a)) for a, _ in built]
    assert dcp_size == 1 or all(plan == plans[0] for plan in plans)
    return plans[0]


@pytest.mark.parametrize("dcp_size", [1, 2])
def test_unequal_decodes_beside_a_prefill(config, dcp_size):
    """PCP 2, decodes of 4, 1 and 2 tokens and a 37-token prefill: each lands in its own slot."""
    requests, prefilling = [(4, 34), (1, 17), (2, 65), (37, 37)], [False, False, False, True]
    step = Step.shuffled(requests, BLOCK * dcp_size, prefilling=prefilling)
    plan = check_step(config(2), step, dcp_size)
    if dcp_size == 2:
        assert plan == (7, [sorted(step.table[3][:2])])


@pytest.mark.parametrize("dcp_size", [1, 2])
@pytest.mark.parametrize(
    ("requests", "prefilling"),
    [
        ([(63, 63), (1, 1)], [True, True]),
        ([(1, 64), (63, 64)], [False, True]),
        ([(1, 65), (1, 65)], [False, True]),
        ([(1, 1)], [True]),
        ([(2, 2)], [True]),
        ([(3, 3)], [True]),
    ],
)
def test_a_tiny_prefill_chunk_is_still_a_prefill(config, requests, prefilling, dcp_size):
    """PCP 2: the steps of prompts of 63 and 65 under a budget of 64, and prompts of 1 to 3."""
    step = Step.shuffled(requests, BLOCK * dcp_size, prefilling=prefilling)
    decodes, gathers = check_step(config(2), step, dcp_size)
    if dcp_size == 2:
        assert (decodes, len(gathers)) == (prefilling.count(False), 1)


@seeded
@given(
    st.sampled_from([(2, 1), (2, 2), (2, 4), (4, 1), (4, 4)]),
    st.sampled_from([1, 4, BLOCK]),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 90)), max_size=3),
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 90)), max_size=3),
)
def test_any_batch(config, sizes, interleave, decodes, prefills):
    pcp_size, dcp_size = sizes
    decodes = decodes if decodes or prefills else [(1, 1)]
    requests = [(new, old + new) for new, old in decodes + prefills]
    prefilling = [False] * len(decodes) + [True] * len(prefills)
    step = Step.shuffled(requests, BLOCK * dcp_size, prefilling=prefilling)
    check_step(config(pcp_size), step, dcp_size, interleave)
