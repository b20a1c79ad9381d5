"""Both DCP paths, with every rank's shard in this process."""

import pytest
import torch

from tests.ut import formulas
from tests.ut.ranks import Rank, pcp_ranks
from tests.ut.steps import OPS, Step, merge_partials, poisoned_cache, randn, select_topk
from vllm_ascend_sfa.attention.dcp_prefill import gather_cache, gather_workspace_bytes
from vllm_ascend_sfa.cache.batch import paged_slots, request_of_tokens
from vllm_ascend_sfa.cache.formats import indexer_format, main_format
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.ops.attention import PARTIAL_ATTENTION, SPARSE_ATTENTION
from vllm_ascend_sfa.ops.cache_write import write_indexer, write_main

SCALE, MAX_CONTEXT = 0.07, 640


@pytest.fixture(scope="module")
def config(make_config):
    return make_config(max_model_len=MAX_CONTEXT)


@pytest.fixture
def new_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


class Shards:
    """The poisoned caches of a DCP group, holding random rows for the requests of `step`."""

    def __init__(self, step, layout, dtype=torch.float32):
        self.step, self.layout = step, layout
        rows = torch.cat(step.context(576)).split(512, -1)
        self.caches = []
        for rank in range(layout.dcp_size):
            cache = poisoned_cache(main_format(dtype), step.num_blocks, layout.block_size)
            slots = step.context_slots(layout.block_size, layout.dcp_size, layout.interleave, rank)
            write_main(OPS, *rows, slots, cache)
            self.caches.append(cache)
        stored = formulas.stored_main(*rows) if dtype == torch.int8 else rows
        self.keys = torch.cat(stored, -1).split(step.lengths)

    def expected(self, query, picks):
        return formulas.attention(self.step, query, self.keys, picks, SCALE)[0].float()

    def partials(self, query, picks):
        """Every rank's output and log-sum-exp, stacked."""
        batch, results = self.step.batch, []
        requests = request_of_tokens(batch.query_ends, len(picks)).unsqueeze(1)
        for rank, cache in enumerate(self.caches):
            local = self.layout.local_picks(picks, rank)
            slots = paged_slots(batch.block_table, self.layout.block_size, requests, local)
            results.append(OPS[PARTIAL_ATTENTION](*query.split(512, -1), cache, slots, SCALE))
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    def all_gather(self, blocks):
        """Rank 0's collective for one gather. What its peers send is ready beforehand."""
        sent = [[plane[blocks][None] for plane in cache] for cache in self.caches[1:]]
        return lambda own, dim: torch.cat([own, *(planes.pop(0) for planes in sent)], dim)

    def attend_to_gathered(self, gathers, query, picks):
        out = torch.zeros(*query.shape[:2], 512)
        for tokens, blocks, batch in gathers:
            cache = gather_cache(self.layout, self.caches[0], blocks, self.all_gather(blocks))
            arguments = *query[tokens].split(512, -1), cache, picks[tokens], batch, SCALE
            out[tokens] = OPS[SPARSE_ATTENTION](*arguments)
        return out


@pytest.mark.usefixtures("new_tensors_hold_nan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(
    ("length", "picked", "holder"), [(5, range(5), 0), (600, range(256, 384, 8), 2)]
)
def test_ranks_without_picks_add_nothing(length, picked, holder, dtype):
    """DCP 4, a 5-token prompt, then 600 tokens with all picks on one rank: zero and minus inf."""
    shards = Shards(Step([(1, length)], [[2, 1]], padding=1), ShardedLayout(128, 4, 128), dtype)
    query, picks = randn(2, 8, 576, seed=1), torch.full((2, 24), -1, dtype=torch.int32)
    picks[0, : len(picked)] = torch.tensor(picked)

    outputs, lse = shards.partials(query, picks)
    empty = torch.ones(4, 2, dtype=torch.bool)
    empty[holder, 0] = False
    assert (outputs[empty] == 0).all() and (lse[empty] == -torch.inf).all()
    torch.testing.assert_close(merge_partials(outputs, lse), shards.expected(query, picks))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(
    ("dcp_size", "interleave"), [(1, 1), (2, 1), (2, 16), (4, 4), (8, 16), (16, 1), (16, 4)]
)
def test_results_do_not_depend_on_dcp(config, dcp_size, interleave, dtype):
    """DCP 1 to 16, both cache dtypes, 64 heads, context above top-k: both paths equal one rank."""
    step = Step.shuffled([(3, 290), (2, 2), (2, 129)], 16 * dcp_size)
    rank = Rank(config, len(step.table[0]), 16, dcp_size, interleave)
    shards = Shards(step, rank.layout, dtype)
    query, picks = randn(step.num_tokens, 64, 576, seed=1), step.random_picks(32)
    expected = shards.expected(query, picks)

    torch.testing.assert_close(merge_partials(*shards.partials(query, picks)), expected)
    if dcp_size > 1:
        gathers = rank.build(step)[0].gathers
        torch.testing.assert_close(shards.attend_to_gathered(gathers, query, picks), expected)


def test_the_ranks_keys_add_up_to_the_querys_own_position(make_config):
    """PCP 2, two shards, interleave 128, MTP 3, queries at 126 to 129: position + 1 keys."""
    sizes = {"prefill_context_parallel_size": 2, "decode_context_parallel_size": 2}
    step = Step([(4, 130)], [[1]], prefilling=[False])
    keys = poisoned_cache(indexer_format(torch.float32), 4, 128)
    write_indexer(OPS, randn(130, 128), torch.arange(130) + 256, keys)
    for rank in pcp_ranks(make_config(**sizes), step, 128, 2, 128):
        _, built = rank.build(step)
        picks = torch.empty(4, 160, dtype=torch.int32)
        queries = randn(4, 2, 128), randn(4, 2)
        select_topk(*queries, keys, built.batch, picks, built.runs, built.context_bounds)
        # With a zero query, every key adds one to the sum of exponentials.
        _, lse = Shards(step, rank.layout).partials(torch.zeros(4, 1, 576), picks)
        assert lse.exp().round().squeeze(2).tolist() == [[127, 128, 128, 128], [0, 0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_large_batch_is_gathered_in_parts_within_the_workspace(config, dtype):
    """Contexts that together exceed the longest request take several gathers, each in bounds."""
    step = Step.shuffled([(1, 500), (2, MAX_CONTEXT), (3, 300), (2, 320), (4, 33)], 32)
    rank = Rank(config, len(step.table[0]), 16, 2)
    shards, gathers = Shards(step, rank.layout, dtype), rank.build(step)[0].gathers
    assert [(g.tokens.start, g.tokens.stop) for g in gathers] == [(1, 3), (3, 8), (8, 12)]

    limit = gather_workspace_bytes(rank.layout, main_format(dtype), MAX_CONTEXT)
    for _, blocks, _ in gathers:
        arguments = rank.layout, shards.caches[0], blocks, shards.all_gather(blocks)
        assert CpuDevice().peak_memory(lambda a=arguments: gather_cache(*a)) <= limit

    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(32)
    out = shards.attend_to_gathered(gathers, query, picks)
    torch.testing.assert_close(out[1:], shards.expected(query, picks)[1:])


def test_under_pcp_both_chunks_of_a_request_read_one_gathered_copy(make_config):
    config = make_config(max_model_len=MAX_CONTEXT, prefill_context_parallel_size=2)
    step = Step.shuffled([(1, 50), (11, 610), (8, 70), (2, 33), (37, 37)], 32)
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(32)
    shards = Shards(step, ShardedLayout(16, 2, 4))
    expected = shards.expected(query, picks)

    for rank in pcp_ranks(config, step, 16, 2, 4):
        gathers = rank.build(step)[0].gathers
        assert [len(gather.blocks) for gather in gathers] == [20, 3 + 2 + 2]
        held = [token for token in rank.held if token >= 0]
        out = shards.attend_to_gathered(gathers, query[held], picks[held])
        torch.testing.assert_close(out[1:], expected[held][1:])
