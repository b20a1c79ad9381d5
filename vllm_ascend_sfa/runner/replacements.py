"""Torch replacements for the Triton kernels of vLLM's model runner.

The platform calls `register_runner_kernels()` in each worker, and `limits.check_sampling_limits`
on each request. The runner has nothing to do: vLLM's classes keep their identity, and
`BlockTables`, `Sampler` and the rest are constructed as usual.

Every replacement is batched torch that never reads a device tensor on the host and launches nothing
on the AI-CPU. The number of its operations does not depend on the number of requests, except where
it works through prompts or a sorted vocabulary in tiles, to bound its memory. Draft graphs capture
`gumbel_sample` and `update_draft_inputs`, so those two take all that varies from device tensors.

A replacement stands in for the Python function that launches a kernel. It stands in for a method
where only the object has what torch needs: tensors where the kernel gets addresses, or host-side
state that bounds the work. An extension leaves vLLM's method in use, and changes what it sees.

These features launch kernels that have no replacement, so the platform must refuse them:

- `VllmConfig.watermark_config`
- `ParallelConfig.enable_batch_sharded_sampling`
- `ModelConfig.enable_trace_replay`
- `ModelConfig.enable_prompt_embeds`
- `VllmConfig.lora_config`
- `SpeculativeConfig.method` other than "mtp", or any speculator class but `MTPSpeculator`
- `SpeculativeConfig.use_multi_module_mtp()`: a checkpoint whose draft steps use several layers
- `SpeculativeConfig.rejection_sample_method` other than "standard": "synthetic", "block", "fly"
- `SpeculativeConfig.enable_adaptive_verification`
- `SpeculativeConfig.draft_lm_head_quantization`
- models with Mamba layers or multi-dimensional RoPE

`KVBlockZeroer` also launches a kernel, unless every cache is bound as a tuple, which it skips.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels

from vllm_ascend_sfa.runner import extensions
from vllm_ascend_sfa.runner.inputs import (
    block_tables,
    draft_inputs,
    request_state,
    staged_writes,
    tokens,
)
from vllm_ascend_sfa.runner.sampling import (
    bad_words,
    draw,
    grammar,
    logit_bias,
    logits_reports,
    logprobs,
    penalties,
    prompt_logprobs,
    rejection,
    scored_rows,
    thinking_budget,
    truncation,
)
from vllm_ascend_sfa.runner.shims import install_registry_shims

RUNNER_PACKAGE = "vllm.v1.worker.gpu"
_SPECULATOR = "spec_decode.target_dependent_ar.speculator"
_PROMPT_WORKER = "sample.prompt_logprob.PromptLogprobsWorker"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "input_batch.prepare_prefill_inputs": tokens.prepare_prefill_inputs,
    "input_batch.prepare_pos_seq_lens": tokens.prepare_pos_seq_lens,
    "input_batch.combine_sampled_and_draft_tokens": tokens.combine_sampled_and_draft_tokens,
    "input_batch.expand_idx_mapping": tokens.expand_idx_mapping,
    "input_batch.get_num_sampled_and_rejected": request_state.get_num_sampled_and_rejected,
    "input_batch.post_update": request_state.post_update,
    "input_batch.post_update_num_computed_tokens": request_state.post_update_num_computed_tokens,
    "metrics.logits.get_num_nans": logits_reports.get_num_nans,
    "sample.greedy_argmax.greedy_argmax": draw.likeliest,
    "sample.gumbel.gumbel_sample": draw.gumbel_sample,
    "sample.logprob.compute_token_logprobs": logprobs.compute_token_logprobs,
    "sample.logprob.compute_topk_scores": logprobs.compute_topk_scores,
    "sample.min_p.apply_min_p": truncation.apply_min_p,
    "sample.output._compact_sampling_mask_triton": logits_reports.compact_sampling_mask,
    "spec_decode.rejection_sampler._flatten_sampled_kernel": rejection.flatten_sampled,
    "spec_decode.rejection_sampler.gather_draft_sampled": rejection.gather_draft_sampled,
    f"{_SPECULATOR}._prepare_decode_inputs_kernel": draft_inputs.prepare_decode_inputs,
    f"{_SPECULATOR}.prepare_prefill_inputs": draft_inputs.prepare_prefill_inputs,
    f"{_SPECULATOR}.update_draft_inputs": draft_inputs.update_draft_inputs,
    "structured_outputs._apply_grammar_bitmask_kernel": grammar.apply_grammar_bitmask,
}

# Nothing reads what these would compute.
SKIPPED: dict[str, Callable[..., None]] = {
    "cp_utils.prepare_dcp_local_seq_lens": tokens.skip_dcp_local_seq_lens,
}

METHODS: dict[str, Callable[..., Any]] = {
    "block_table.BlockTables.compute_slot_mappings": block_tables.compute_slot_mappings,
    "block_table.BlockTables.gather_block_tables": block_tables.gather_block_tables,
    "buffer_utils.FusedStagedWriter.apply": staged_writes.apply_fused_writes,
    "buffer_utils.StagedWriteTensor.apply_write": staged_writes.apply_write,
    "model_runner.GPUModelRunner._get_num_drafted_and_verified": rejection.count_drafts,
    "sample.bad_words.BadWordsState.apply": bad_words.apply_bad_words,
    "sample.logit_bias.LogitBiasState.apply": logit_bias.apply_logit_bias,
    "sample.penalties.PenaltiesState.apply": penalties.apply_penalties,
    "sample.penalties.PenaltiesState.apply_staged_writes": penalties.admit_requests,
    f"{_PROMPT_WORKER}.compute_prompt_logprobs": prompt_logprobs.compute_prompt_logprobs,
    f"{_PROMPT_WORKER}.compute_prompt_token_id_logprobs": (
        prompt_logprobs.compute_prompt_token_id_logprobs
    ),
    "sample.sampler.Sampler.sample": draw.sample,
    "sample.states.SamplingStates.apply_temperature": draw.apply_temperature,
    "sample.states.SamplingStates.apply_top_k_top_p": truncation.apply_top_k_top_p,
    "sample.thinking_budget.ThinkingBudgetState.apply": thinking_budget.apply_thinking_budget,
    "sample.thinking_budget.ThinkingBudgetState.apply_staged_writes": (
        thinking_budget.admit_requests
    ),
    "spec_decode.rejection_sampler.RejectionSampler._verify": rejection.verify_drafts,
}

EXTENSIONS: dict[str, Callable[..., Any]] = {
    "model_runner.GPUModelRunner.prepare_inputs": extensions.prepare_inputs,
    "model_runner.GPUModelRunner.sample": scored_rows.sample_from_views,
    "pcp_manager.PCPManager.partition_batch": extensions.partition_batch,
    f"{_PROMPT_WORKER}.__init__": extensions.init_prompt_logprobs,
    "states.RequestState.__init__": extensions.init_request_state,
}


@functools.cache
def register_runner_kernels() -> None:
    """Install the replacements, whether or not Triton is present. Later calls do nothing."""
    install_registry_shims()
    methods = METHODS | {name: _extended(name, around) for name, around in EXTENSIONS.items()}
    overrides = FUNCTIONS | SKIPPED | {name: _unwrapped(method) for name, method in methods.items()}
    register_kernels({f"{RUNNER_PACKAGE}.{name}": impl for name, impl in overrides.items()})


def _extended(name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    original = pkgutil.resolve_name(f"{RUNNER_PACKAGE}.{name}")
    return functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))


def _unwrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """Have the registry install `method` itself, so that it receives `self`.

    The registry wraps an implementation in an object that does not bind, unless the
    implementation has the four attributes by which it recognises a Triton kernel.
    """
    vars(method).update(dict.fromkeys(("__getitem__", "run", "warmup", "arg_names")))
    return method
