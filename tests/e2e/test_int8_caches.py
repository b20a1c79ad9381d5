"""The int8 caches, alone and together, on one rank and sharded."""

from statistics import median

import pytest

from tests.e2e.engines import (
    INT8_CACHES,
    INT8_INDEXER,
    INT8_MAIN,
    ON_CPU,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    replays,
)
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, prompt_lengths

PROMPTS = make_prompts(prompt_lengths(dcp_size=4))


def _row_bytes(llm, kind):
    """Bytes for each token that one rank holds."""
    config = config_of(llm)
    copies = config.parallel_config.decode_context_parallel_size if kind == "indexer" else 1
    (size,) = set(llm.collective_rpc("cache_bytes", args=(kind,))[0].values())
    return size / (config.cache_config.num_gpu_blocks * 128 * copies)


@pytest.fixture(scope="module")
def on_one_rank(checkpoint):
    with engine(checkpoint(), **INT8_CACHES) as llm:
        return assert_matches_transformers(llm, PROMPTS)


@pytest.mark.parametrize(
    "parallel",
    [layout(tp=2, dcp=2, interleave=128), layout(tp=2, pcp=2, dcp=4, ep=True)],
    ids=["tp2-dcp2", "tp2-pcp2-dcp4-ep"],
)
def test_sharded_engines_match_one_rank(checkpoint, on_one_rank, parallel):
    with engine(checkpoint(), **parallel, **INT8_CACHES) as llm:
        sharded = assert_matches_transformers(llm, PROMPTS)
        assert (_row_bytes(llm, "main"), _row_bytes(llm, "indexer")) == (656, 130)
        assert replays(llm) > 0
    if not ON_CPU:
        return  # in 16 bits, the order of a sum over ranks already moves logprobs past 1e-3

    # A different order of fp32 sums tips a few values into the next int8 step, and now and then
    # that swaps a key at the top-k boundary. So the typical position must agree, in every request.
    for ours, alone in zip(sharded, on_one_rank, strict=True):
        same_history = [p for p in alone.logprobs if ours.tokens[: p + 1] == alone.tokens[: p + 1]]
        gaps = {
            p: max(
                abs(ours.logprobs[p][token] - alone.logprobs[p][token])
                for token in ours.logprobs[p].keys() & alone.logprobs[p].keys()
            )
            for p in same_history
        }
        assert median(gaps.values()) < 1e-3
        assert median(gap for p, gap in gaps.items() if p >= alone.prompt_length - 1) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "cache", "parallel"),
    [
        ("glm_moe_dsa", INT8_MAIN, layout(pcp=2, dcp=2)),
        ("deepseek_v32", INT8_INDEXER, layout(tp=2, dcp=2, interleave=32)),
    ],
    ids=["main", "indexer"],
)
def test_each_cache_works_alone(checkpoint, architecture, cache, parallel):
    with engine(checkpoint(architecture), **parallel, **cache) as llm:
        assert_matches_transformers(llm)
        size = config_of(llm).model_config.dtype.itemsize
        expected = (656, 128 * size) if cache is INT8_MAIN else (576 * size, 130)
        assert (_row_bytes(llm, "main"), _row_bytes(llm, "indexer")) == expected
