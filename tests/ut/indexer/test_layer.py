from functools import partial

import numpy as np
import pytest
import torch

from tests.ut import formulas
from tests.ut.ranks import INDEXER, Rank, bind_poisoned_cache
from tests.ut.steps import OPS, Products, Step, randn, run_indexer, shuffled_table, written_slots
from vllm_ascend_sfa.device.cpu.graph import CpuGraph
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.ops.cache_write import write_indexer
from vllm_ascend_sfa.settings.layers import layer_spec

HEADS, TOP_K = 32, 16
INT8 = {"indexer_kv_dtype": "int8"}


@pytest.fixture
def make_config(make_config):
    return partial(make_config, hf_overrides={"index_topk": TOP_K})


def layer_with_cache(config, num_blocks):
    layer = IndexerLayer(INDEXER, layer_spec(config, 0), config, OPS)
    bind_poisoned_cache(layer, num_blocks)
    return layer


def inputs(tokens, dtype=torch.float32):
    shapes = [(tokens, HEADS, 128), (tokens, 128), (tokens, HEADS)]
    query, key, weights = (randn(*shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes))
    key[:, 64:] = -key[:, :64].roll(1, 1)  # its mean is zero
    return query, key, weights


def run(layer, rank, step, query, key, weights):
    out = torch.empty(step.num_tokens, TOP_K, dtype=torch.int32)
    with rank.running(step):
        run_indexer(layer, query, key, weights, out)
    return out


@pytest.mark.parametrize(
    ("dtype", "rotated_dtype"),
    [("float32", torch.bfloat16), ("bfloat16", torch.bfloat16), ("float16", torch.float16)],
)
def test_int8_rotates_keys_and_queries_before_quantising(make_config, dtype, rotated_dtype):
    config, step = make_config(dtype=dtype, attention_config=INT8), Step([(100, 100)], [[2]])
    layer = layer_with_cache(config, 3)
    # Sums of sixteenths are exact in fp32, so the order of addition cannot change a byte.
    query, key, weights = ((x * 16).round() / 16 for x in inputs(100, getattr(torch, dtype)))
    picks = run(layer, Rank(config, 1), step, query, key, weights)

    rotated = [(x.double() @ formulas.HADAMARD).to(rotated_dtype) for x in (query, key)]
    steps, scales = formulas.int8_steps(rotated[1])
    np.testing.assert_array_equal(layer.kv_cache[0][2, :100], steps)
    np.testing.assert_array_equal(layer.kv_cache[1][2, :100], scales.astype(np.float16))
    stored_query, stored_key = map(formulas.stored_indexer, rotated)
    formulas.assert_best(picks, formulas.indexer_scores(step, stored_query, weights, [stored_key]))
    formulas.assert_best(picks, formulas.indexer_scores(step, query, weights, [key]), 0.03)


@pytest.mark.parametrize("attention_config", [{}, INT8], ids=["float", "int8"])
def test_every_dcp_rank_holds_all_keys_and_picks_alike(make_config, attention_config):
    """DCP 2, interleave 128, 300 tokens in chunks of 100: all keys, but 172 and 128 main rows."""
    config = make_config(
        tensor_parallel_size=2,
        decode_context_parallel_size=2,
        cp_kv_cache_interleave_size=128,
        attention_config=attention_config,
    )
    whole, (query, key, weights) = Step([(300, 300)], [[3, 1]]), inputs(300)
    picks, main_rows = [], []
    for dcp_rank in range(2):
        layer, rank = layer_with_cache(config, 4), Rank(config, 2, 128, 2, 128, dcp_rank)
        chunks, main_slots = [], set()
        for end in (100, 200, 300):
            step, new = Step([(100, end)], whole.table), slice(end - 100, end)
            chunks.append(run(layer, rank, step, query[new], key[new], weights[new]))
            main_slots |= set(rank.build(step)[0].slots.tolist()) - {-1}
        assert written_slots(layer.kv_cache) == sorted(whole.indexer_slots(128, 2))
        picks.append(torch.cat(chunks))
        main_rows.append(len(main_slots))

    assert main_rows == [172, 128]
    assert torch.equal(*picks)
    scores = formulas.indexer_scores(whole, query, weights, [key])
    formulas.assert_best(picks[0], scores, 0.03 if attention_config else 1e-5)


@pytest.mark.parametrize("max_model_len", [2048, 131072])
def test_replay_follows_the_live_step_and_not_the_longest_allowed(make_config, max_model_len):
    config = make_config(
        max_model_len=max_model_len, tensor_parallel_size=2, decode_context_parallel_size=2
    )
    layer, rank = layer_with_cache(config, 13), Rank(config, max_model_len // 256, dcp_size=2)
    table, (query, key, weights) = shuffled_table(3, 4), inputs(3)
    out = torch.empty(3, TOP_K, dtype=torch.int32)
    with rank.running(Step([(1, 1)] * 3, table)):
        graph = FullGraph(
            lambda: CpuGraph({}), lambda: run_indexer(layer, query, key, weights, out), 131072
        )

    for lengths in ([1024, 300, 20], [128, 17]):
        padding = 3 - len(lengths)
        step = Step([(1, n) for n in lengths] + [(0, 0)] * padding, table, padding)
        keys = step.context(128)
        write_indexer(OPS, torch.cat(keys), step.context_slots(256), layer.kv_cache)
        rank.build(step)
        with Products() as products:
            graph.replay()

        keys = [torch.cat([old[:-1], new[None]]) for old, new in zip(keys, key, strict=True)]
        scores = formulas.indexer_scores(step, query, weights, keys)
        formulas.assert_best(out[: len(scores)], scores)
        assert products.flops == 3 * max(lengths) * 2 * HEADS * (128 + 1)
