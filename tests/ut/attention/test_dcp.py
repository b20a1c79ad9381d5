"""Both DCP paths, with every rank's shard in this process."""

import pytest
import torch

from tests.ut.attention.shards import Shards
from tests.ut.ranks import Rank, gathered_blocks, pcp_ranks
from tests.ut.steps import OPS, Step, merge_partials, poisoned_cache, randn, select_topk
from vllm_ascend_sfa.attention.dcp_prefill import gather_cache, gather_workspace_bytes
from vllm_ascend_sfa.cache.formats import indexer_format, main_format
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.ops.cache_write import write_indexer

MAX_CONTEXT, TOP_K = 640, 96


@pytest.fixture(scope="module")
def config(make_config):
    return make_config(max_model_len=MAX_CONTEXT)


@pytest.fixture
def new_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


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
    query, picks = randn(step.num_tokens, 64, 576, seed=1), step.random_picks(TOP_K)
    expected = shards.expected(query, picks)

    torch.testing.assert_close(merge_partials(*shards.partials(query, picks)), expected)
    if dcp_size > 1:
        torch.testing.assert_close(shards.attend(rank.build(step)[0], query, picks), expected)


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
@pytest.mark.parametrize(("interleave", "sizes"), [(1, [20, 30, 2]), (16, [40, 12])])
def test_a_large_batch_is_gathered_in_parts_within_the_workspace(config, interleave, sizes, dtype):
    """The workspace holds 60 blocks: 30 and their reordered copy, or 40 and the rank's half."""
    step = Step.shuffled([(1, 500), (2, MAX_CONTEXT), (3, MAX_CONTEXT), (3, 320), (4, 33)], 32)
    rank = Rank(config, len(step.table[0]), 16, 2, interleave)
    shards, (built, _) = Shards(step, rank.layout, dtype), rank.build(step)
    assert list(map(len, gathered_blocks(built))) == sizes

    limit = gather_workspace_bytes(rank.layout, main_format(dtype), MAX_CONTEXT)
    for blocks, _ in built.prefill.uses:
        arguments = rank.layout, shards.caches[0], blocks, shards.all_gather(blocks)
        assert CpuDevice().peak_memory(lambda a=arguments: gather_cache(*a)) <= limit

    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    out = shards.attend(built, query, picks)
    torch.testing.assert_close(out[1:], shards.expected(query, picks)[1:])


def share_prefix(step, requests, blocks):
    for request in requests[1:]:
        step.table[request][:blocks] = step.table[requests[0]][:blocks]


@pytest.mark.parametrize("interleave", [1, 16])
@pytest.mark.parametrize("pcp_size", [1, 2])
def test_a_shared_block_is_gathered_once(make_config, pcp_size, interleave):
    """Four prefills share 18 of at most 20 blocks. Two long strangers sit between them."""
    config = make_config(max_model_len=MAX_CONTEXT, prefill_context_parallel_size=pcp_size)
    lengths = [600, MAX_CONTEXT, 590, MAX_CONTEXT, 610, 607]
    step = Step.shuffled([(8, length) for length in lengths], 32)
    share_prefix(step, [0, 2, 4, 5], 18)
    needed = {b for row, n in zip(step.table, lengths, strict=True) for b in row[: -(-n // 32)]}
    shards = Shards(step, ShardedLayout(16, 2, interleave))
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    expected = shards.expected(query, picks)

    ranks = [Rank(config, 22, 16, 2, interleave, rank, rank % pcp_size) for rank in range(2)]
    built = [rank.build(step)[0] for rank in ranks]
    first, second = map(gathered_blocks, built)
    assert first == second and len(first[0]) == 18 + 1 + 1 + 2 + 1
    assert sorted(block for blocks in first for block in blocks) == sorted(needed)
    for rank, own in zip(ranks, built, strict=True):
        out = shards.attend(own, query[rank.held], picks[rank.held])
        torch.testing.assert_close(out, expected[rank.held])


def test_requests_that_overflow_a_gather_are_parted_where_they_share_least(config):
    """All share one block, and two pairs 17 more: 39 blocks, of which a gather takes 30."""
    step = Step.shuffled([(2, 600)] * 4, 32)
    share_prefix(step, [0, 1, 2, 3], 1)
    for pair in ([0, 2], [1, 3]):
        share_prefix(step, pair, 18)
    rank = Rank(config, len(step.table[0]), 16, 2)
    shards, (built, _) = Shards(step, rank.layout), rank.build(step)
    assert list(map(len, gathered_blocks(built))) == [20, 20]
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    torch.testing.assert_close(shards.attend(built, query, picks), shards.expected(query, picks))


def test_under_pcp_both_chunks_of_a_request_read_one_gathered_copy(make_config):
    config = make_config(max_model_len=MAX_CONTEXT, prefill_context_parallel_size=2)
    step = Step.shuffled([(1, 50), (11, 610), (8, 70), (2, 33), (37, 37)], 32)
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    shards = Shards(step, ShardedLayout(16, 2, 4))
    expected = shards.expected(query, picks)

    for rank in pcp_ranks(config, step, 16, 2, 4):
        built, _ = rank.build(step)
        assert list(map(len, gathered_blocks(built))) == [20 + 3 + 2 + 2]
        held = [token for token in rank.held if token >= 0]
        out = shards.attend(built, query[rank.held], picks[rank.held])
        torch.testing.assert_close(out[1 : len(held)], expected[held][1:])
        assert (out[len(held) :] == 0).all()
