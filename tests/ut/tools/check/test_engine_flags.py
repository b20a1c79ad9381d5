from pathlib import Path

import pytest

from vllm_ascend_sfa.tools.check.engine_flags import parse_engine_flags
from vllm_ascend_sfa.tools.check.tiny_check import plan_requests

# vLLM takes a path that does not exist for a name on the Hugging Face hub.
MODEL = Path(__file__).parent


def test_defaults_chunk_and_mix_prompts_that_reach_every_rank():
    args = parse_engine_flags(MODEL, ["-tp", "8", "-dcp", "8"])
    prompts, questions = plan_requests(args)
    question = questions[0]
    assert args.max_num_seqs < len(prompts)
    assert (
        args.max_num_batched_tokens < 8 * 128 < min(len(prompts[-1]), len(question.prompt_tokens))
    )
    assert args.max_model_len > len(prompts[-1]) + 16
    assert args.max_model_len > len(question.prompt_tokens + question.answer_tokens)


def test_the_users_flags_win():
    args = parse_engine_flags(MODEL, ["--max-model-len=4096", "--max-num-seqs=512"])
    plan_requests(args)
    assert (args.max_model_len, args.max_num_seqs) == (4096, 512)
    assert args.max_num_batched_tokens >= 512


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--max-model-len=500", "--max-model-len: the check's requests have up to 812 tokens"),
    ],
)
def test_unusable_flags_are_refused(flag, message):
    with pytest.raises(ValueError, match=message):
        plan_requests(parse_engine_flags(MODEL, [flag]))
