"""Options that only tune code which this plugin does not have. They are listed, and ignored."""

import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.options.additional import TUNING_KEYS, given_keys, refusal
from vllm_ascend_sfa.options.record import option_record

_ALL2ALL_BACKEND = "allgather_reducescatter"
_COMPILER_FIELDS = (
    "backend",
    "cache_dir",
    "compile_cache_save_format",
    "compile_ranges_endpoints",
    "compile_sizes",
    "cudagraph_copy_inputs",
    "debug_dump_path",
    "dynamic_shapes_config",
    "inductor_compile_config",
    "inductor_passes",
    "max_prefill_cudagraph_capture_tokens",
    "pass_config",
    "prefill_cudagraph_capture_token_sizes",
    "splitting_ops",
    "use_inductor_graph_partition",
)

_MORE_WEIGHTS = (
    "Weights are not sharded by layer or over PCP ranks, so they can take more memory than under "
    "vllm-ascend. `vllm-ascend-sfa plan` tells whether they fit."
)
_NO_MC2 = "Experts exchange tokens by HCCL's all-gather and reduce-scatter, between hosts too."
_NO_DSA_CP = "FlashComm1 does not turn on DSA-CP: set enable_dsa_cp in --additional-config."
_CONSEQUENCES = {
    "enable_pcp_o_proj_weight_sharding": _MORE_WEIGHTS,
    "enable_pcp_embedding_lmhead_weight_sharding": _MORE_WEIGHTS,
    "layer_sharding": _MORE_WEIGHTS,
    "enable_mc2_hierarchy_comm": _NO_MC2,
    "mc2_comm_alg": _NO_MC2,
}
_BATCH_INVARIANCE = (
    "VLLM_BATCH_INVARIANT=1 selects no other operators. Requests never read each other's data and "
    "a seed fixes a request's random numbers, but rounding depends on the batch, so logprobs can "
    "differ in their last bits and a near-tie can change a token."
)


def vllm_ascend_variables() -> dict[str, str]:
    """The variables that are set for vllm-ascend. None of them has an effect here."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("VLLM_ASCEND_") and not name.startswith("VLLM_ASCEND_SFA_")
    }


def ignore_tuning(config: VllmConfig) -> None:
    record, given = option_record(config.model_config), given_keys(config)
    record.ignored += [key for key in given if key in TUNING_KEYS]
    record.ignored += vllm_ascend_variables()
    record.ignored += _reset_vllm_tuning(config)

    if given.get("rot_path") and not _carries_rotation(config):
        raise refusal(
            "rot_path",
            "only a checkpoint's own rot.weight is read, and this one does not set is_rot_used",
            "Use a checkpoint that was exported with rot.weight, or leave the key out",
        )
    for key, consequence in _CONSEQUENCES.items():
        if given.get(key):
            record.notice(consequence)
    if config.parallel_config.prefill_context_parallel_size > 1:
        record.notice(_MORE_WEIGHTS)  # vllm-ascend shards them without being asked
    flashcomm = given.get("enable_flashcomm1") or (
        vllm_ascend_variables().get("VLLM_ASCEND_ENABLE_FLASHCOMM1") == "1"
    )
    if flashcomm and "enable_dsa_cp" not in given:
        record.notice(_NO_DSA_CP)
    if envs.VLLM_BATCH_INVARIANT:
        record.notice(_BATCH_INVARIANCE)


def _reset_vllm_tuning(config: VllmConfig) -> list[str]:
    """Put vLLM's choices of kernels back to their defaults, so that none takes partial effect."""
    attention, kernels = config.attention_config, config.kernel_config
    if attention.indexer_logits_dtype == "float32":  # vLLM's own choice for DeepSeek, and ours
        attention.indexer_logits_dtype = "auto"
    names = [
        *_reset("attention_config", attention, _fields_but(attention, "indexer_kv_dtype")),
        *_reset("kernel_config", kernels, _fields_but(kernels, "enable_jit_warmup")),
        *_reset("compilation_config", config.compilation_config, _COMPILER_FIELDS),
    ]
    if config.parallel_config.all2all_backend != _ALL2ALL_BACKEND:
        config.parallel_config.all2all_backend = _ALL2ALL_BACKEND
        names.append("--all2all-backend")
    names += _reset_dcp_exchange(config)
    if (draft := config.speculative_config) is not None and draft.moe_backend is not None:
        draft.moe_backend = None
        names.append("speculative_config.moe_backend")
    return names


def _reset_dcp_exchange(config: VllmConfig) -> list[str]:
    """DCP has one exchange here. A replicated query would widen q_b_proj, and PCP refuses a2a."""
    parallel = config.parallel_config
    asked = {
        "--dcp-q-replicate": parallel.dcp_q_replicate,
        "--dcp-comm-backend": parallel.dcp_comm_backend not in (None, "ag_rs"),
    }
    parallel.dcp_q_replicate, parallel.dcp_comm_backend = False, "ag_rs"
    if config.model_config.architecture == "GlmMoeDsaForCausalLM" and all(asked.values()):
        return []  # vLLM's own choice
    return [name for name, is_asked in asked.items() if is_asked]


def _fields_but(section: Any, kept: str) -> list[str]:
    return [field.name for field in fields(section) if field.name != kept]


def _reset(section_name: str, section: Any, names: Iterable[str]) -> list[str]:
    defaults = type(section)()
    changed = [name for name in names if getattr(section, name) != getattr(defaults, name)]
    for name in changed:
        setattr(section, name, getattr(defaults, name))
    return [f"{section_name}.{name}" for name in changed]


def _carries_rotation(config: VllmConfig) -> bool:
    checkpoint = getattr(config.quant_config, "checkpoint", None)
    return checkpoint is not None and checkpoint.has_rotation
