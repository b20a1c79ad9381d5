"""Refuse sampling options that do not fit the sampler's fixed buffers, or the engine's messages.

vLLM checks these only in the worker, where the error stops the engine.
"""

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logit_bias import (
    MAX_NUM_ALLOWED_TOKEN_IDS,
    MAX_NUM_LOGIT_BIAS_TOKENS,
    MAX_NUM_STOP_TOKEN_IDS,
)

from vllm_ascend_sfa.settings.json_files import values_at_depth

# vLLM adds the model's end-of-sequence tokens to the stop tokens after the platform's check.
_ROOM_FOR_EOS_TOKENS = 16
# The runner adds the prompt's length to `max_tokens`, in int32. No context has 2**24 tokens.
_MOST_NEW_TOKENS = 2**31 - 2**24
# The scheduler pickles `extra_args` for its workers, which fails at fewer levels than JSON allows.
_DEEPEST_EXTRA_ARGS = 32


def check_sampling_limits(params: SamplingParams) -> None:
    _check_extra_args(params.extra_args or {})
    # Stop tokens reach the device only so that min_tokens can mask them.
    masked_stops = params.all_stop_token_ids if params.min_tokens else None
    # vLLM checks the ids that it derives from `bad_words`, but a request may bring its own.
    bad_words = params.bad_words_token_ids or []
    bad_tokens = [token for word in bad_words for token in word]
    for option, values, limit in (
        ("bad_words", bad_words, envs.VLLM_MAX_NUM_BAD_WORDS),
        ("bad_words", bad_tokens, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
        ("allowed_token_ids", params.allowed_token_ids, MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", masked_stops, MAX_NUM_STOP_TOKEN_IDS - _ROOM_FOR_EOS_TOKENS),
    ):
        if values and len(values) > limit:
            raise VLLMValidationError(
                f"{option} has {len(values)} entries, and the sampler holds at most {limit}.",
                parameter=option,
            )
    for option, numbers, lowest, highest in (
        ("seed", [params.seed or 0], -(2**63), 2**63 - 1),
        ("max_tokens", [params.max_tokens or 1], 1, _MOST_NEW_TOKENS),
        ("bad_words", bad_tokens, 0, 2**31 - 1),
        ("stop_token_ids", masked_stops or [], 0, 2**31 - 1),
    ):
        for number in numbers:
            if not lowest <= number <= highest:
                raise VLLMValidationError(
                    f"{option} must be between {lowest} and {highest}.",
                    parameter=option,
                    value=number,
                )


def _check_extra_args(extra_args: dict[str, object]) -> None:
    """They hold a request's `kv_transfer_params` and `vllm_xargs`, as the client wrote them."""
    if not isinstance(extra_args.get("kv_transfer_params"), dict | None):
        option = "kv_transfer_params"
        raise VLLMValidationError(f"{option} must be an object.", parameter=option)
    for option, value in extra_args.items():
        if values_at_depth(value, _DEEPEST_EXTRA_ARGS):
            raise VLLMValidationError(
                f"{option} is nested more than {_DEEPEST_EXTRA_ARGS} deep.", parameter=option
            )
