import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ut import formulas
from tests.ut.steps import DTYPES, OPS, Step, poisoned_cache, randn, seeded, select_topk
from vllm_ascend_sfa.cache.formats import FP8, indexer_format
from vllm_ascend_sfa.ops.cache_write import write_indexer

BLOCK, HEADS, TOP_K = 16, 8, 12
# Decodes around the top-k, multi-token decodes, requests without queries, and prefills.
MIXED = Step.shuffled(
    [(1, 1), (1, 12), (1, 13), (1, 90), (3, 14), (3, 49), (0, 9), (30, 30), (17, 65), (0, 0)],
    BLOCK,
    padding=3,
)


def inputs(step, dtype=torch.float32):
    query = randn(step.num_tokens, HEADS, 128, seed=1, dtype=dtype)
    return query, randn(step.num_tokens, HEADS, seed=2, dtype=dtype), step.context(128, dtype=dtype)


def select(step, query, weights, keys, cache_dtype=torch.float32, slack=0, window=None):
    cache = poisoned_cache(indexer_format(cache_dtype), step.num_blocks, BLOCK)
    write_indexer(OPS, torch.cat(keys), step.context_slots(BLOCK), cache)
    batch = step.batch
    for blocks, (queries, length) in zip(batch.block_table, step.requests, strict=True):
        if window:  # vLLM puts its null block in place of those that have left the window
            blocks[: max(length - queries + 1 - window, 0) // BLOCK] = 0
    out = torch.full((step.num_tokens, TOP_K), 777, dtype=torch.int32)
    runs, bounds = step.runs_and_bounds()
    select_topk(query, weights, cache, batch, out, runs, [b + slack for b in bounds], window)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_picks_are_the_best_visible_keys(dtype):
    arguments = MIXED, *inputs(MIXED, dtype)
    formulas.assert_best(select(*arguments, dtype), formulas.indexer_scores(*arguments))


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_picks_are_exact_on_the_stored_values_and_close_on_the_originals(dtype):
    query, weights, keys = inputs(MIXED, dtype)
    picks = select(MIXED, query, weights, keys, torch.int8)
    stored = formulas.stored_indexer(query), weights.half(), [*map(formulas.stored_indexer, keys)]
    formulas.assert_best(picks, formulas.indexer_scores(MIXED, *stored))
    formulas.assert_best(picks, formulas.indexer_scores(MIXED, query, weights, keys), 0.03)


def test_fp8_picks_are_exact_on_the_stored_values():
    def stored(x):
        values, _, scale = formulas.fp8_steps(x)
        return torch.from_numpy(values * scale)

    query, weights, keys = inputs(MIXED)
    scores = formulas.indexer_scores(MIXED, stored(query), weights.bfloat16(), [*map(stored, keys)])
    formulas.assert_best(select(MIXED, query, weights, keys, FP8), scores)


@pytest.mark.parametrize(("cache_dtype", "slack"), [(torch.float32, BLOCK), (torch.int8, 0)])
@pytest.mark.parametrize("window", [1, 5, TOP_K, TOP_K + 1, BLOCK, 29, 2 * BLOCK + 1, 89, 500])
def test_picks_are_the_best_keys_of_the_last_positions(window, cache_dtype, slack):
    query, weights, keys = inputs(MIXED)
    picks = select(MIXED, query, weights, keys, cache_dtype, slack, window)
    if cache_dtype == torch.int8:
        query, *keys = map(formulas.stored_indexer, (query, *keys))
        weights = weights.half()
    scores = formulas.indexer_scores(MIXED, query, weights, keys)
    for row, seen in zip(picks, scores, strict=False):
        first = max(len(seen) - window, 0)
        assert row[0] >= 0 and (row[row >= 0] >= first).all()
        row[row >= 0] -= first
    formulas.assert_best(picks, [seen[-window:] for seen in scores])


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 19]), st.integers(0, 60)), min_size=1, max_size=5),
    st.integers(0, 2),
    st.integers(0, BLOCK),
)
def test_any_batch_with_any_loose_context_bound(requests, padding, slack):
    step = Step.shuffled([(new, old + new) for new, old in requests], BLOCK, padding=padding)
    arguments = step, *inputs(step)
    formulas.assert_best(select(*arguments, slack=slack), formulas.indexer_scores(*arguments))


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("tile", [1, 3 * HEADS * 512, 7 * HEADS * 512])
def test_same_top_k_under_any_tiling(tile, cache_dtype, monkeypatch):
    """Cutting queries and keys into smaller tiles changes no pick."""
    step = Step.shuffled([(1, 700)] * 2 + [(2, 90)] * 4 + [(9, 600)], BLOCK)
    query, weights, keys = inputs(step)
    # With so few heads, negative weights could make the best keys tie at zero.
    arguments = step, query, weights.abs(), keys, cache_dtype
    in_one_tile = select(*arguments)
    monkeypatch.setattr("vllm_ascend_sfa.ops.indexer.portable.tile_elements", lambda device: tile)
    assert torch.equal(select(*arguments).sort().values, in_one_tile.sort().values)


def test_equal_scores_still_give_distinct_visible_keys():
    query, weights, keys = inputs(MIXED)
    arguments = MIXED, query, weights * 0, keys
    formulas.assert_best(select(*arguments), formulas.indexer_scores(*arguments))


@pytest.mark.parametrize("weight", [torch.nan, -torch.inf])
def test_scores_that_are_not_finite_never_pick_a_hidden_key(weight):
    query, weights, keys = inputs(MIXED)
    picks = select(MIXED, query.abs(), weights.fill_(weight), [key.abs() for key in keys])
    for row, (_, position) in zip(picks, MIXED.tokens, strict=False):
        assert row[: position + 1].min() >= 0 and row.max() <= position
