import pytest

from vllm_ascend_sfa.tools.comparison.recording import NEW_TOKENS, prompt_lengths


@pytest.mark.parametrize(
    ("topk", "block_size", "dcp_size"), [(96, 128, 1), (96, 128, 4), (16, 64, 2), (96, 16, 1)]
)
def test_prompts_reach_past_the_top_k_and_every_rank(topk, block_size, dcp_size):
    lengths = prompt_lengths(topk, block_size, dcp_size)
    assert min(lengths) == 1
    assert max(lengths) > max(4 * topk, block_size * dcp_size)
    for boundary in (topk, block_size * dcp_size):
        assert any(length < boundary < length + NEW_TOKENS - 1 for length in lengths)
