"""`enable_dsa_cp`, with every rank's share in this process."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.steps import OPS, Step, poisoned_cache, randn, seeded, select_topk
from vllm_ascend_sfa.cache.batch import QueryRun
from vllm_ascend_sfa.cache.formats import indexer_format
from vllm_ascend_sfa.indexer.query_share import ShareBuffers, deal
from vllm_ascend_sfa.ops.cache_write import write_indexer

BLOCK, HEADS, TOP_K = 16, 8, 6
CPU = torch.device("cpu")


def buffers_for(step):
    """As small as the builder's may be."""
    return ShareBuffers(len(step.requests), len(step.table[0]), step.num_tokens, CPU)


def visible_keys(batch):
    """For each query of a batch, as its contract defines them."""
    lens = np.diff(batch.query_ends.numpy(), prepend=0)
    return [
        max(keys - later, 0)
        for queries, keys in zip(lens.tolist(), batch.key_lens.tolist(), strict=True)
        for later in reversed(range(queries))
    ]


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 35), st.integers(0, 30)), min_size=1, max_size=4),
    st.sampled_from([2, 3, 4, 8]),
)
def test_the_gathered_shares_are_the_picks_of_the_whole_batch(requests, ranks):
    step = Step.shuffled([(new, old + new) for new, old in requests], BLOCK)
    query, weights = randn(step.num_tokens, HEADS, 128, seed=1), randn(step.num_tokens, HEADS)
    keys = step.context(128)
    cache = poisoned_cache(indexer_format(torch.float32), step.num_blocks, BLOCK)
    write_indexer(OPS, torch.cat(keys), step.context_slots(BLOCK), cache)

    sent, tokens, rows = [], [], []
    for rank in range(ranks):
        dealt = deal(np.array(step.query_lens), ranks, rank)
        batch, share = buffers_for(step).fill(dealt, step.batch)
        own = share.tokens.long()
        sent.append(torch.full((share.width, TOP_K), 777, dtype=torch.int32))
        runs = [QueryRun(1, length) for length in dealt.piece_lens.tolist()]
        if runs:
            arguments = cache, batch, sent[-1][: len(own)], runs, batch.key_lens.tolist()
            select_topk(query[own], weights[own], *arguments)
        tokens += own.tolist()
        rows.append(share.gathered_rows)

    assert sorted(tokens) == list(range(step.num_tokens))
    assert all(torch.equal(each, rows[0]) for each in rows)
    picks = torch.stack(sent).flatten(0, 1)[rows[0].long()]
    formulas.assert_best(picks, formulas.indexer_scores(step, query, weights, keys))


@pytest.mark.parametrize(("tokens", "ranks"), [(4096, 4), (4099, 8), (1001, 3)])
def test_ranks_share_a_prefills_causal_work_evenly(tokens, ranks):
    deals = [deal(np.array([tokens]), ranks, rank) for rank in range(ranks)]
    work = np.array([(each.tokens + 1).sum() for each in deals])
    assert work.max() <= 1.01 * work.mean()
    assert deals[0].width <= tokens // ranks + 2


def test_decodes_stay_whole_and_take_turns():
    deals = [deal(np.array([4] * 5), 4, rank) for rank in range(4)]
    assert [each.piece_requests.tolist() for each in deals] == [[0, 4], [1], [2], [3]]
    assert {length for each in deals for length in each.piece_lens.tolist()} == {4}


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_graphs_share_keeps_its_addresses_and_follows_the_lengths(ranks):
    """Graph size 80, MTP 3, every request count. Two ranks cut each request, and eight do not."""
    for rank in range(ranks):
        dealt, buffers, addresses = deal(np.full(20, 4), ranks, rank), None, set()
        for count in range(20, 0, -1):
            requests = [(4, 9 + request) for request in range(count)] + [(4, 4)] * (20 - count)
            step = Step(requests, [[1 + request, 0] for request in range(20)])
            buffers = buffers or buffers_for(step)
            batch, share = buffers.fill(dealt, step.batch)

            expected = [step.tokens[token][1] + 1 for token in share.tokens.tolist()]
            assert visible_keys(batch) == expected
            buffers.count_keys(len(batch.key_lens), step.batch.key_lens + 1)
            assert visible_keys(batch) == [keys + 1 for keys in expected]
            read = (*batch, share.tokens, share.gathered_rows)
            addresses.add(tuple((each.data_ptr(), each.shape) for each in read))
        assert len(addresses) == 1, "a graph reads the same memory at every replay"
