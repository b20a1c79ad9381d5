"""How much memory is left for the caches."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config

from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.device.base import Device
from vllm_ascend_sfa.device.cpu.memory import tensor_bytes
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_dtype, model_spec
from vllm_ascend_sfa.operators import operator_workspace_bytes
from vllm_ascend_sfa.runner.model_runner import AscendSFAModelRunner
from vllm_ascend_sfa.runner.step_memory import (
    attention_bytes,
    largest_steps,
    layer_steps,
    peak_bytes,
)
from vllm_ascend_sfa.settings import offload

# Verification widens the sampled drafts' logits to fp32, and takes their log-softmax.
_LIVE_DRAFT_LOGITS = 2


class Peaks(NamedTuple):
    """The bytes of tensors that are alive together."""

    largest_step: int
    captured_step: int
    sampling: int


class MemoryProfile(NamedTuple):
    """Bytes on one rank."""

    spare: int  # the budget less the weights and whatever else stays allocated
    activations: int  # the peak of the largest batch or of the widest sampling
    workspace: int  # bounds on what the caches' operators allocate, which that run leaves out
    graphs: int

    @property
    def reserved(self) -> int:
        return self.activations + self.workspace + self.graphs

    @property
    def for_caches(self) -> int:
        return self.spare - self.reserved

    def __str__(self) -> str:
        spare, activations, workspace, graphs = (f"{size / 2**20:,.0f} MiB" for size in self)
        return (
            f"{spare} is left beside the weights; activations take {activations}, "
            f"the workspace {workspace} and graphs {graphs}"
        )


def ranks_on_host(parallel: ParallelConfig) -> int:
    return parallel.local_world_size * max(parallel.data_parallel_size_local, 1)


def profile_memory(runner: AscendSFAModelRunner, device: Device) -> MemoryProfile:
    config = runner.vllm_config
    with set_current_vllm_config(config):
        activations = device.peak_memory(runner.profile_run)
        verifies = config.num_speculative_tokens and runner.is_last_pp_rank
        sampling = _draft_sampling_bytes(runner, device) if verifies else 0
    spare = device.spare_memory(
        config.cache_config.resolved_gpu_memory_utilization,
        ranks_on_host(config.parallel_config),
        _resident_tensors(runner),
    )
    decoding = 0
    if chip := device.chip():
        # The run has rehearsed the experts' worst routing, but it has no cache to attend to.
        activations = max(activations, *map(attention_bytes, largest_steps(config, chip)))
        decoding = captured_step_bytes(config, chip)
    peaks = Peaks(activations, decoding, sampling)
    tiles = operator_workspace_bytes(config, runner.device)
    return complete_profile(config, runner.cache_layers(CacheLayer), tiles, spare, peaks)


def captured_step_bytes(config: VllmConfig, chip: str) -> int:
    """A decode is never split by token, and its experts' buffers have room for any routing."""
    if not (tokens := config.compilation_config.max_cudagraph_capture_size):
        return 0
    return max(map(peak_bytes, layer_steps(config, chip, tokens, split=False)))


def _resident_tensors(runner: AscendSFAModelRunner) -> torch.nn.Module:
    """For a device whose allocator cannot tell what stays allocated."""
    resident = torch.nn.ModuleList(filter(None, (runner.get_model(), runner.get_draft_model())))
    if runner.speculator is not None and (logits := runner.speculator.draft_logits) is not None:
        resident.register_buffer("draft_logits", logits.values)
    return resident


def draft_logits_bytes(config: VllmConfig) -> int:
    """What `draft_sample_method: probabilistic` keeps from each step for the next one."""
    draft, model = config.speculative_config, config.model_config
    if draft is None or draft.draft_sample_method != "probabilistic":
        return 0
    rows = config.scheduler_config.max_num_seqs * draft.num_speculative_tokens
    return rows * model.get_vocab_size() * model.head_dtype.itemsize


def _draft_sampling_bytes(runner: AscendSFAModelRunner, device: Device) -> int:
    """vLLM's profile samples one row for each request. A real step has one for each draft too."""
    config = runner.vllm_config
    rows = most_decode_tokens(config)
    requests, width = (
        min(config.scheduler_config.max_num_seqs, rows),
        model_spec(config).hidden_size,
    )
    hidden = torch.zeros(
        requests, width, dtype=model_dtype(config.model_config), device=runner.device
    )
    return device.peak_memory(lambda: runner._dummy_sampler_run(hidden)) * rows // requests


def most_decode_tokens(config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    tokens = scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(tokens, scheduler.max_num_batched_tokens)


def complete_profile(
    config: VllmConfig,
    layers: Iterable[CacheLayer],
    tiles: int,
    spare: int,
    peaks: Peaks,
) -> MemoryProfile:
    """Add the sizes that follow from the configuration to those that are measured.

    `tiles` is the workspace that the operators declare.
    """
    # The draft's rows may be wider than the target's.
    attention = max(
        (layer for layer in layers if isinstance(layer, AttentionLayer)),
        key=lambda layer: layer.spec.format.bytes_per_token,
    )
    activations, captured_step, sampling = peaks
    most_tokens = config.scheduler_config.max_num_batched_tokens
    decode_tokens = most_decode_tokens(config)
    if draft_logits_bytes(config):
        sampling += _LIVE_DRAFT_LOGITS * decode_tokens * config.model_config.get_vocab_size() * 4
    exchanges = attention.dcp_workspace_bytes(config.model_config.max_model_len, decode_tokens)
    # The graphs' shared pool holds the largest captured decode step apart from eager memory.
    graphs = 0
    if captured := config.compilation_config.max_cudagraph_capture_size:
        graphs = max(captured_step, activations * captured // most_tokens)
        graphs += tiles + attention.dcp_workspace_bytes(0, captured)
    workspace = tiles + exchanges + offload.buffer_bytes(config)
    return MemoryProfile(spare, max(activations, sampling), workspace, graphs)


def cache_memory(config: VllmConfig, profile: MemoryProfile) -> int:
    if profile.for_caches <= 0 and config.cache_config.num_gpu_blocks_override is None:
        cause = str(profile)
        remedy = (
            "lower --max-num-batched-tokens, --max-num-seqs or --max-model-len, "
            "or set --kv-cache-memory-bytes"
        )
        if profile.spare <= 0:
            cause = f"the weights alone pass the budget by {-profile.spare / 2**20:,.0f} MiB"
            remedy = "spread the weights over more cards, or use a quantised checkpoint"
        raise ConfigurationError(
            "--gpu-memory-utilization",
            f"no memory remains for the caches: {cause}",
            f"Raise it, {remedy}",
        )
    return max(profile.for_caches, 0)


def weight_bytes(models: Iterable[torch.nn.Module | None]) -> int:
    """Parameters and buffers. What the draft shares with the target counts once."""
    return tensor_bytes(torch.nn.ModuleList(model for model in models if model is not None))
