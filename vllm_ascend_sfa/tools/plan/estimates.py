"""What an engine measures on its card, and a plan can only estimate."""

from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_ascend_sfa.dispatching import dispatch_plan, hccl_buffer_mb
from vllm_ascend_sfa.models import model_dtype, model_spec
from vllm_ascend_sfa.moe.ways import uses_ep_group
from vllm_ascend_sfa.runner.memory import (
    Peaks,
    captured_step_bytes,
    draft_logits_bytes,
    most_decode_tokens,
)
from vllm_ascend_sfa.runner.step_memory import largest_steps, peak_bytes
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.settings.vocabulary import shard_group_sizes

# The gathered logits, their fp32 copy, and top-p's sorted values, masks and sums.
_LIVE_LOGITS = 6
# Block tables, the requests' state and the operators' constants.
_SMALL_BUFFERS = 8 << 20
# One kernel's workspace is alive at a time. Beside a fixed part it holds intermediate results and
# copies of strided operands, so it grows with the step.
_FIXED_CANN_WORKSPACE = 16 << 20
_ACTIVATIONS_PER_CANN_WORKSPACE = 8


class Allowance(NamedTuple):
    """Bytes that the vendor's libraries take for themselves. Only a card can show how many."""

    cann: int
    hccl: int


def estimate_peaks(config: VllmConfig, chip: str) -> Peaks:
    largest = max(map(peak_bytes, largest_steps(config, chip)))
    return Peaks(largest, captured_step_bytes(config, chip), _sampling_bytes(config))


def _sampling_bytes(config: VllmConfig) -> int:
    """A head that DP ranks shard takes the rows of them all, and ends before the sampler starts."""
    model, floats = model_spec(config), model_dtype(config.model_config).itemsize
    in_head = (settings_of(config).head_dp_shards * model.hidden_size + model.vocab_size) * floats
    return most_decode_tokens(config) * max(in_head, _LIVE_LOGITS * model.vocab_size * 4)


def buffer_bytes(config: VllmConfig) -> int:
    """The runner's tensors, which stay allocated beside the weights."""
    model, scheduler = model_spec(config), config.scheduler_config
    row, picks = model.hidden_size * model_dtype(config.model_config).itemsize, model.top_k * 4
    by_token = picks
    if config.speculative_config is not None:
        by_token += row + picks
    if config.parallel_config.pipeline_parallel_size > 1:
        by_token += 2 * row + picks
    token_ids = scheduler.max_num_seqs * config.model_config.max_model_len * 4
    by_request = token_ids + draft_logits_bytes(config)
    return scheduler.max_num_batched_tokens * by_token + by_request + _SMALL_BUFFERS


def allowance(config: VllmConfig, chip: str, peaks: Peaks) -> Allowance:
    cann = _FIXED_CANN_WORKSPACE + peaks.largest_step // _ACTIVATIONS_PER_CANN_WORKSPACE
    megabytes = (
        _communicators(config, chip) * hccl_buffer_mb() + dispatch_plan(config, chip).buffer_mb
    )
    return Allowance(cann, 2 * megabytes << 20)


def _communicators(config: VllmConfig, chip: str) -> int:
    parallel = config.parallel_config
    sizes = (
        parallel.tensor_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.prefill_context_parallel_size,
        *{parallel.data_parallel_size, *shard_group_sizes(config)},
        # One group passes hidden states on, and another brings the sampled tokens back.
        parallel.pipeline_parallel_size,
        parallel.pipeline_parallel_size,
    )
    return sum(size > 1 for size in sizes) + uses_ep_group(config, chip)
