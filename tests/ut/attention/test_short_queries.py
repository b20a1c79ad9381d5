"""Queries that see no more than top-k keys: no scores, all picks, and dense attention."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.attention.shards import Shards
from tests.ut.ranks import INDEXER, Rank, bind_poisoned_cache
from tests.ut.steps import OPS, Products, Step, randn, run_indexer, seeded
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.ops.cache_write import write_indexer
from vllm_ascend_sfa.ops.dense import repays
from vllm_ascend_sfa.settings.layers import layer_spec

TOP_K, HEADS = 96, 4
# A short and a long decode, a chunk that crosses the top-k, two short prompts, a late chunk.
MIXED = [(1, 40), (1, 300), (80, 120), (50, 50), (96, 96), (20, 200)]

decodes = st.lists(st.tuples(st.just(1), st.integers(1, 200)), max_size=2)
chunks = st.tuples(st.integers(2, 110), st.sampled_from([0, 0, 5, 64, 95, 96, 130]))
prefills = st.lists(chunks.map(lambda chunk: (chunk[0], sum(chunk))), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def config(make_config):
    return make_config()


@pytest.fixture(scope="module")
def indexer(config):
    return IndexerLayer(INDEXER, layer_spec(config, 0), config, OPS)


def pick(config, layer, step):
    """Checks the picks of a step. Returns the indexer's metadata and the FLOPs of its scores."""
    bind_poisoned_cache(layer, step.num_blocks)
    layer.kv_cache[0][0] = 0  # the null block
    keys = step.context(128)
    for each in keys:
        each[:, 64:] = -each[:, :64]  # with a mean of zero, the norm leaves it as it is
    write_indexer(OPS, torch.cat(keys), step.context_slots(128), layer.kv_cache)
    new_keys = torch.stack([keys[request][position] for request, position in step.tokens])
    query, weights = randn(step.num_tokens, HEADS, 128, seed=1), randn(step.num_tokens, HEADS)
    picks = torch.full((step.num_tokens, TOP_K), 777, dtype=torch.int32)
    with Rank(config, len(step.table[0])).running(step), Products() as products:
        run_indexer(layer, query, new_keys, weights, picks)
        built = layer.step_metadata()
    formulas.assert_best(picks, formulas.indexer_scores(step, query, weights, keys))
    return built, products.flops


def keys_seen(batch):
    """By each query of a batch."""
    ends, lengths = batch.query_ends.tolist(), batch.key_lens.tolist()
    rows = zip([0, *ends], ends, lengths, strict=False)
    return [max(keys - (end - 1 - at), 0) for start, end, keys in rows for at in range(start, end)]


def dense_tokens(plan):
    stretches = [stretch for use in plan.uses for stretch in use.stretches] if plan else []
    parts = [(s.tokens.start + part.tokens.start, part) for s in stretches for part in s.dense]
    return [(first + run.start, first + run.stop) for first, part in parts for run in part.runs]


@seeded
@given(decodes, prefills)
def test_only_queries_with_more_than_top_k_keys_are_scored(config, indexer, decodes, prefills):
    step = Step.shuffled(decodes + prefills, 128)
    built, _ = pick(config, indexer, step)
    wanted = [position + 1 if position >= TOP_K else 0 for _, position in step.tokens]
    if built.scored is None:
        assert all(wanted)
    elif not any(wanted):
        assert built.scored.tokens == slice(0, 0)
    else:
        projected = wanted[built.scored.tokens]
        assert keys_seen(built.scored.batch) == projected and sum(projected) == sum(wanted)
        assert projected[0] and projected[-1]


def test_a_step_of_short_contexts_multiplies_nothing(config, indexer):
    assert pick(config, indexer, Step.shuffled([(1, 96), (96, 96), (30, 70)], 128))[1] == 0


@seeded
@given(decodes, prefills, st.sampled_from([torch.float32, torch.int8]), st.sampled_from([0, 1, 48]))
def test_any_step_attends_as_the_formula_does(config, decodes, prefills, dtype, interleave):
    """Without DCP, and with it for both ways to deal positions. A block is no whole page."""
    dcp_size = 2 if interleave else 1
    step = Step.shuffled(decodes + prefills, 48 * dcp_size)
    rank = Rank(config, len(step.table[0]), 48, dcp_size, interleave or 1)
    shards, (built, _) = Shards(step, rank.layout, dtype), rank.build(step)
    if built.prefill is None:
        assert not interleave and all(n < TOP_K or length > n for n, length in prefills)
        return
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    out, own = shards.attend(built, query, picks), slice(len(decodes) if interleave else 0, None)
    torch.testing.assert_close(out[own], shards.expected(query, picks)[own])


@pytest.mark.parametrize("dcp_size", [1, 2])
def test_short_queries_leave_the_sparse_operator(config, dcp_size):
    step = Step.shuffled(MIXED, 128 * dcp_size)
    plan = Rank(config, len(step.table[0]), dcp_size=dcp_size).build(step)[0].prefill
    assert dense_tokens(plan) == [(2, 58), (82, 228)]
    ((_, (stretch,)),) = plan.uses
    of_decodes = [40, 300] if dcp_size == 1 else [0, 0]
    sparse = [*of_decodes, *[0] * 56, *range(97, 121), *[0] * 146, *range(181, 201)]
    assert keys_seen(stretch.sparse) == sparse


@pytest.mark.parametrize(
    "requests",
    [[(15, 95)], [(30, 30), (9, 200)]],
    ids=["too few queries for the rows copied", "too little work for a launch"],
)
def test_sparse_attention_stays_where_it_is_cheaper(config, requests):
    step = Step.shuffled(requests, 128)
    assert Rank(config, len(step.table[0])).build(step)[0].prefill is None


def test_the_narrowest_window_of_any_layer_limits_both(make_config):
    """A layer without a window may reuse the picks of one that has it."""
    config = make_config(additional_config={"max_attention_window": [None, 40]})
    step = Step.shuffled([(100, 100)], 128)
    attention, indexer = Rank(config, len(step.table[0])).build(step)
    assert dense_tokens(attention.prefill) == [(0, 40)]
    assert indexer.scored.tokens == slice(40, 100)


def test_without_the_vendors_dense_operator_its_sparse_one_serves():
    on_card = {"sparse_attention_c8": "ascend", "dense_attention": "ascend"}
    assert repays(OPS) and repays(SimpleNamespace(sources=on_card))
    assert not repays(SimpleNamespace(sources=on_card | {"dense_attention": "portable"}))


def test_many_heads_are_attended_to_in_parts(make_config):
    """2^16 heads stand for real sizes: a part then holds one request."""
    step = Step.shuffled([(90, 90)] * 3, 128)
    rank = Rank(make_config(), len(step.table[0]))
    rank.attention._planner._heads = 2**16
    shards, (built, _) = Shards(step, rank.layout), rank.build(step)
    assert len(built.prefill.uses[0].stretches[0].dense) == 3
    query, picks = randn(step.num_tokens, 2, 576, seed=1), step.random_picks(TOP_K)
    torch.testing.assert_close(shards.attend(built, query, picks), shards.expected(query, picks))
