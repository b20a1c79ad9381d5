import math

import pytest
import torch

from tests.ut import formulas
from tests.ut.steps import DTYPES, OPS, Step, int32, merge_partials, poisoned_cache, randn
from vllm_ascend_sfa.cache.formats import main_format
from vllm_ascend_sfa.ops.attention import PARTIAL_ATTENTION, SPARSE_ATTENTION
from vllm_ascend_sfa.ops.cache_write import write_main

BLOCK, SCALE = 16, 0.07
# Decodes, a multi-token decode, two requests without queries, a prefill and a continued one.
MIXED = Step.shuffled(
    [(1, 1), (1, 70), (3, 33), (0, 9), (20, 20), (17, 65), (0, 0)], BLOCK, padding=3
)
PICKS = MIXED.random_picks(24)


def query_and_keys(dtype):
    return randn(MIXED.num_tokens, 4, 576, seed=1, dtype=dtype), MIXED.context(576, dtype=dtype)


def cache_of(keys, dtype):
    cache = poisoned_cache(main_format(dtype), MIXED.num_blocks, BLOCK)
    write_main(OPS, *torch.cat(keys).split(512, -1), MIXED.context_slots(BLOCK), cache)
    return cache


def as_stored(keys, int8):
    return [torch.cat(formulas.stored_main(*k.split(512, -1)), -1) for k in keys] if int8 else keys


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sparse_attention_matches_fp64_on_the_stored_values(dtype, int8):
    query, keys = query_and_keys(dtype)
    cache = cache_of(keys, torch.int8 if int8 else dtype)
    out = OPS[SPARSE_ATTENTION](*query.split(512, -1), cache, PICKS, MIXED.batch, SCALE)

    assert out.dtype == dtype
    stored, _ = formulas.attention(MIXED, query, as_stored(keys, int8), PICKS, SCALE)
    torch.testing.assert_close(out.double(), stored, atol=1e-5, rtol=torch.finfo(dtype).eps)
    original, _ = formulas.attention(MIXED, query, keys, PICKS, SCALE)
    assert (out - original).norm() < 0.02 * original.norm()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_partial_attention_gives_output_and_log_sum_exp_in_fp32(dtype, int8):
    query, keys = query_and_keys(dtype)
    cache = cache_of(keys, torch.int8 if int8 else dtype)
    slots_of = MIXED.context_slots(BLOCK).split(MIXED.lengths)
    slots = PICKS.clone()
    for token, (request, _) in enumerate(MIXED.tokens):
        slots[token] = slots_of[request][PICKS[token]].where(PICKS[token] >= 0, -1)

    results = OPS[PARTIAL_ATTENTION](*query.split(512, -1), cache, slots, SCALE)
    expected = formulas.attention(MIXED, query, as_stored(keys, int8), PICKS, SCALE)
    torch.testing.assert_close(results, tuple(x.float() for x in expected), atol=1e-5, rtol=1e-5)


def test_a_token_at_a_time_gives_the_same_attention(monkeypatch):
    monkeypatch.setattr("vllm_ascend_sfa.ops.attention.portable.tile_elements", lambda device: 1)
    query, keys = query_and_keys(torch.float32)
    cache = cache_of(keys, torch.float32)
    out = OPS[SPARSE_ATTENTION](*query.split(512, -1), cache, PICKS, MIXED.batch, SCALE)
    expected, _ = formulas.attention(MIXED, query, keys, PICKS, SCALE)
    torch.testing.assert_close(out, expected.float())


@pytest.mark.parametrize(
    ("outputs", "lse", "merged"),
    [
        ([1, 5], [math.log(3), 0], 2),
        ([1, 5, 0], [math.log(3), 0, -math.inf], 2),
        ([1, 5], [200 + math.log(3), 200], 2),
        ([0, 5], [-math.inf, -1e30], 5),
        ([0, 0], [-math.inf, -math.inf], 0),
    ],
)
def test_merge_weighs_ranks_by_their_log_sum_exp(outputs, lse, merged):
    wide = torch.tensor(outputs).float().view(-1, 1, 1, 1).repeat(1, 1, 1, 512)
    result = merge_partials(wide, torch.tensor(lse).view(-1, 1, 1))[0, 0, 0]
    assert result.item() == pytest.approx(merged, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("picks", {"positions": PICKS.long()}),
        ("picks", {"positions": PICKS[1:]}),
        ("query rope", {"rope": torch.zeros(MIXED.num_tokens, 4, 32)}),
        ("key_lens", {"batch": MIXED.batch._replace(key_lens=int32([1]))}),
        ("block_table", {"batch": MIXED.batch._replace(block_table=int32(MIXED.table)[:, :2])}),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, wrong):
    query, keys = query_and_keys(torch.float32)
    right = {"rope": query[..., 512:], "positions": PICKS, "batch": MIXED.batch, "scale": SCALE}
    with pytest.raises(ValueError, match=f"^{name} must be"):
        OPS[SPARSE_ATTENTION](
            query[..., :512], cache=cache_of(keys, torch.float32), **right | wrong
        )
