"""Dealing a step's tokens, with every rank's share in this process."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut.steps import Step, seeded
from vllm_ascend_sfa.attention.split_decodes import SplitDecodes
from vllm_ascend_sfa.cache.batch import Queries
from vllm_ascend_sfa.token_share import TokenShare

CPU = torch.device("cpu")


def shares(tokens, ranks):
    return [TokenShare.of(tokens, ranks, rank, CPU) for rank in range(ranks)]


@seeded
@given(st.integers(1, 70), st.sampled_from([2, 3, 4, 16]))
def test_the_shares_hold_each_token_once_and_any_padding_last(tokens, ranks):
    whole, dealt = torch.arange(tokens), shares(tokens, ranks)
    gathered = torch.cat([share.own(whole) for share in dealt])[:tokens]
    assert torch.equal(gathered[dealt[0].places], whole)

    slots_of_two_pcp_ranks = torch.cat([whole + 100, whole + 200])
    expected = torch.cat([gathered + 100, gathered + 200])
    assert torch.equal(dealt[0].dealt_slots(slots_of_two_pcp_ranks), expected)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 35), st.integers(0, 30)), min_size=1, max_size=4),
    st.sampled_from([2, 4, 16]),
    st.integers(0, 9),
)
def test_each_query_of_a_cut_sees_its_own_request_up_to_itself(requests, ranks, padding):
    step = Step.shuffled([(new, old + new) for new, old in requests], 16)
    lens, contexts = np.array(step.requests).T
    whole = Queries(step.batch, lens, contexts, np.arange(len(lens)))
    for share in shares(step.num_tokens + padding, ranks):
        own, seen = share.cut(whole), []
        assert own.lens.cumsum().tolist() == own.batch.query_ends.tolist()
        assert own.contexts.tolist() == own.batch.key_lens.tolist()
        assert own.batch.block_table.tolist() == [step.table[row] for row in own.rows]
        for row, count, keys in zip(own.rows, own.lens, own.contexts, strict=True):
            seen += [(row, position) for position in range(keys - count, keys)]
        tokens = share.own(torch.arange(share.tokens)).tolist()
        assert seen == [step.tokens[token] for token in tokens if token < step.num_tokens]


@pytest.mark.parametrize(("tokens", "ranks"), [(4096, 4), (4099, 8), (1001, 3)])
def test_ranks_share_a_prefills_causal_work_evenly(tokens, ranks):
    keys = torch.cat([share.own(torch.arange(tokens) + 1) for share in shares(tokens, ranks)])
    work = np.array([own.sum() for own in keys[:tokens].split(len(keys) // ranks)])
    assert work.max() <= 1.01 * work.mean()


@pytest.mark.parametrize("decodes", [1, 7, 12, 17])
def test_decodes_reach_the_shards_in_the_batchs_order(decodes):
    dealt = shares(18, 4)
    plans = [SplitDecodes.of(share, decodes) for share in dealt]
    sent = torch.cat([s.own(torch.arange(18))[: p.own] for s, p in zip(dealt, plans, strict=True)])
    there, back = [slice(None)] * 2 if plans[0].reorderings is None else plans[0].reorderings
    assert sent[there].tolist() == list(range(decodes))
    assert torch.equal(sent[there][back], sent)
