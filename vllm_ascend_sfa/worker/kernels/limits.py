"""Refuse sampling options that do not fit the sampler's fixed buffers.

vLLM checks these only in the worker, where the error stops the engine.
"""

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logit_bias import (
    MAX_NUM_ALLOWED_TOKEN_IDS,
    MAX_NUM_LOGIT_BIAS_TOKENS,
    MAX_NUM_STOP_TOKEN_IDS,
)

# vLLM adds the model's end-of-sequence tokens to the stop tokens after the platform's check.
_ROOM_FOR_EOS_TOKENS = 16


def check_sampling_limits(params: SamplingParams) -> None:
    # Stop tokens reach the device only so that min_tokens can mask them.
    masked_stops = params.all_stop_token_ids if params.min_tokens else None
    for option, values, limit in (
        ("allowed_token_ids", params.allowed_token_ids, MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", masked_stops, MAX_NUM_STOP_TOKEN_IDS - _ROOM_FOR_EOS_TOKENS),
    ):
        if values and len(values) > limit:
            raise VLLMValidationError(
                f"{option} has {len(values)} entries, and the sampler holds at most {limit}.",
                parameter=option,
            )
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise VLLMValidationError(
            "seed must fit a signed 64-bit integer.", parameter="seed", value=params.seed
        )
