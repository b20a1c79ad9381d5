from pathlib import Path

import pytest

from vllm_ascend_sfa.accuracy.engine_run import parse_engine_flags
from vllm_ascend_sfa.accuracy.recording import NEW_TOKENS, prompt_lengths

# vLLM takes a path that does not exist for a name on the Hugging Face hub.
MODEL = Path(__file__).parent


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("npu", "bfloat16")])
def test_defaults_chunk_and_mix_the_prompts(device, dtype):
    args = parse_engine_flags(MODEL, ["-tp", "4", "-dcp", "4"], device)
    lengths = prompt_lengths(dcp_size=4)
    assert args.dtype == dtype
    assert args.max_num_batched_tokens < max(lengths) <= args.max_model_len - NEW_TOKENS
    assert args.max_num_seqs < len(lengths)


def test_the_users_flags_win():
    flags = ["--dtype=float16", "--max-model-len=4096", "--max-num-seqs=512"]
    args = parse_engine_flags(MODEL, flags, "cpu")
    assert (args.dtype, args.max_model_len, args.max_num_seqs) == ("float16", 4096, 512)
    assert args.max_num_batched_tokens >= 512


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--model=other", "builds its own model"),
        ("--max-model-len=100", "must be at least"),
    ],
)
def test_unusable_flags_are_refused(flag, message):
    with pytest.raises(ValueError, match=message):
        parse_engine_flags(MODEL, [flag], "cpu")
