"""Layers are not all alike, and a pipeline stage knows them by their number in the whole model."""

import copy

import pytest

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import (
    INT8_INDEXER,
    assert_matches_transformers,
    config_of,
    engine,
    layout,
    mtp,
    replays,
)
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

SCHEDULE = {"num_layers": 8, "index_topk_freq": 4, "index_skip_topk_offset": 3}
INDEXER_LAYERS = [0, 1, 2, 6]


def _caches(llm, kind):
    return sorted(
        each for rank in llm.collective_rpc("cache_formats", args=(kind,)) for each in rank
    )


def test_a_stage_starts_on_a_layer_that_reuses_topk(checkpoint, monkeypatch):
    """Layer 2's top-k outlives layer 3, and passes through a stage that has no indexer."""
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4,1,3")
    with engine(checkpoint("glm_moe_dsa", **SCHEDULE), **layout(pp=3)) as llm:
        assert_matches_transformers(llm, make_prompts([5, 90, 300]))
        assert replays(llm) > 0
        assert [layer for layer, *_ in _caches(llm, "indexer")] == INDEXER_LAYERS


@pytest.mark.parametrize("int8_layers", [[], [2, 3, 4]], ids=["float", "int8"])
def test_windows_and_formats_follow_global_layers(checkpoint, monkeypatch, int8_layers):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3,4")
    extra = {"max_attention_window": [128, 256], "indexer_kv_dtype_layers": int8_layers}
    as_given = copy.deepcopy(extra)
    options = layout(pp=2) | INT8_INDEXER | {"additional_config": extra}
    with engine(checkpoint(num_layers=7), **options) as llm:
        assert_matches_transformers(llm, make_prompts([120, 400]))
        model_format = str(config_of(llm).model_config.dtype).removeprefix("torch.")
        assert _caches(llm, "indexer") == [
            [layer, "int8" if layer in int8_layers else model_format, [128, 256][layer % 2]]
            for layer in range(7)
        ]
    assert extra == as_given


def test_blocks_that_leave_a_window_are_used_again(checkpoint):
    """Layer 2 reuses the top-k of layer 1, which sees everything, and keeps what its window holds.

    Each window has its own blocks. Kept whole, 990 tokens would need 2 x 62 of the 92.
    """
    windows = {"additional_config": {"max_attention_window": [140, 0, 140, None]}}
    options = {"block_size": 16, "num_gpu_blocks_override": 92, "max_num_batched_tokens": 100}
    with engine(checkpoint("glm_moe_dsa"), **windows, **options) as llm:
        (prompt,) = make_prompts([990])
        assert_matches_transformers(llm, [prompt])
        assert_matches_transformers(llm, [prompt[:-5]], prompt_logprobs=False)  # a cached prefix
        assert replays(llm) > 0


def test_windows_under_dcp_reach_the_draft_layer(checkpoint):
    windows = {"additional_config": {"max_attention_window": [150, -1, 40]}}
    with engine(checkpoint(mtp=True), **layout(tp=2, dcp=2), **windows, **mtp()) as llm:
        assert _caches(llm, "main")[-1][::2] == [3, 150]
        assert_drafts_match_reference(llm, run_with_drafts(llm))


def test_under_dcp_a_layer_that_reuses_topk_does_not_inherit_a_window(checkpoint):
    """Layers 3 to 5 reuse the top-k of layer 2, and only 3 and 5 have a window.

    The checkpoint has indexer weights for them, as GLM-5.1's has, which must stay unused.
    """
    model = checkpoint("glm_moe_dsa", **SCHEDULE, ship_unused_indexers=True)
    windows = {"additional_config": {"max_attention_window": [1024, 40]}}
    with engine(model, **layout(tp=2, dcp=2), **windows) as llm:
        assert [window for *_, window in _caches(llm, "main")[::2]] == [None, 40] * 4
        assert [layer for layer, *_ in _caches(llm, "indexer")[::2]] == INDEXER_LAYERS
        assert_matches_transformers(llm, make_prompts([300]))
