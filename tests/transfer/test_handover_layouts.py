"""Pairs whose sides differ. Each kind of parallelism is on each side once."""

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import (
    DRAFT_STEPS,
    INT8_INDEXER,
    assert_matches_transformers,
    config_of,
    layout,
    mtp,
    replays,
)
from tests.transfer.pairs import pair
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

LENGTHS = [2, 257, 387]
POSITIONS = sum(LENGTHS) - len(LENGTHS)
ONE_GRAPH = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [4]}}


def assert_handed_over(both, longest_query=1):
    assert max(both.collective_rpc("longest_query")) == [longest_query]
    assert both.counter("external_prefix_cache_hits") == POSITIONS
    assert replays(both) > 0 or config_of(both).model_config.enforce_eager
    both.assert_no_block_is_held()


def test_glm_from_a_pipeline_to_single_rows_of_two_shards(checkpoint):
    """Four layers and the draft, of which one layer has no indexer."""
    model = checkpoint("glm_moe_dsa", mtp=True)
    # Only an eager step shows the draft's logits.
    decode = layout(tp=2, dcp=2, interleave=1) | {"enforce_eager": True}
    with pair(model, layout(pp=2), decode, **mtp()) as both:
        both.collective_rpc("longest_query")
        run = run_with_drafts(both, make_prompts(LENGTHS), prompt_logprobs=False)
        assert_drafts_match_reference(both, run)
        # The two ranks share out the main rows, and each needs every key of the indexer.
        assert both.counter("handover_bytes") == POSITIONS * (5 * 576 + 2 * 4 * 128) * 4
        assert_handed_over(both, 1 + DRAFT_STEPS)


def test_windows_from_two_replicas_to_a_pipeline_with_larger_blocks(checkpoint):
    """The last position of 257 sees position 127, which a window of 130 has left by the end."""
    prefill, decode = layout(dp=2) | {"block_size": 64}, layout(pp=2)
    windows = {"additional_config": {"max_attention_window": [130, None, 200]}}
    with pair(checkpoint(), prefill, decode, **windows, **ONE_GRAPH) as both:
        both.collective_rpc("longest_query")
        assert_matches_transformers(both, make_prompts(LENGTHS), prompt_logprobs=False)
        assert both.collective_rpc("cache_groups") == [[3], [3]]
        # A layer reads from the block in which its window starts: of 387, blocks 2, 0 and 1.
        assert both.counter("handover_bytes") == (3 * POSITIONS - 256 - 128) * (576 + 128) * 4
        assert_handed_over(both)


def test_bf16_from_sharded_context_to_two_replicas(checkpoint):
    """The main cache is bf16, and the indexer's is int8 in two layers and bf16 in one."""
    formats = INT8_INDEXER | {"additional_config": {"indexer_kv_dtype_layers": [0, 2]}}
    prefill, decode = layout(pcp=2, dcp=2, interleave=32), layout(dp=2)
    with pair(checkpoint(), prefill, decode, dtype="bfloat16", **formats, **ONE_GRAPH) as both:
        both.collective_rpc("longest_query")
        assert_matches_transformers(both, make_prompts(LENGTHS), prompt_logprobs=False)
        assert both.counter("handover_bytes") == POSITIONS * (3 * 576 * 2 + 2 * 130 + 256)
        assert_handed_over(both)


def test_eight_bit_rows_from_tensor_shards_to_split_context(checkpoint):
    """The main cache is int8 and the indexer's fp8."""
    formats = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "fp8"}}
    prefill = layout(tp=2) | {"additional_config": {"enable_dsa_cp": True}}
    decode = layout(pcp=2, dcp=2, interleave=128)
    with pair(checkpoint(), prefill, decode, **formats, **ONE_GRAPH) as both:
        both.collective_rpc("longest_query")
        assert_matches_transformers(both, make_prompts(LENGTHS), prompt_logprobs=False)
        assert both.counter("handover_bytes") == POSITIONS * 3 * (656 + 2 * 132)
        assert_handed_over(both)


def test_windows_and_an_fp8_draft_from_split_context_to_two_shards(checkpoint):
    """Under DCP the decode keeps the rows before each window, and later prompts hit them."""
    options = mtp(kv_cache_dtype="fp8") | {"additional_config": {"max_attention_window": 130}}
    prefill, decode = layout(pcp=2), layout(tp=2, dcp=2, interleave=128)
    with pair(checkpoint(mtp=True), prefill, decode, **options, **ONE_GRAPH) as both:
        both.collective_rpc("longest_query")
        prompts = make_prompts(LENGTHS)
        assert_drafts_match_reference(both, run_with_drafts(both, prompts, prompt_logprobs=False))
        assert_matches_transformers(both.decode, [prompts[-1][:258]], prompt_logprobs=False)
        assert both.counter("prefix_cache_hits") == 256
        assert_handed_over(both, 1 + DRAFT_STEPS)


def test_blocks_that_are_used_again_still_merge_into_runs(checkpoint):
    """Each side has four blocks, and a prompt takes them all."""
    options = {"num_gpu_blocks_override": 5, "max_num_batched_tokens": 512, "max_model_len": 500}
    with pair(checkpoint(), enforce_eager=True, **options) as both:
        for prompt in make_prompts([400, 400]):
            assert_matches_transformers(both, [prompt], prompt_logprobs=False)
        assert both.counter("handover_descriptors") == 2 * 3 * 3  # prompts, layers and planes
