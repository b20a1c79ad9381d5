"""vLLM options that the plugin cannot honour."""

from operator import attrgetter

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError

# The vendor's paged operators take these block sizes.
_BLOCK_MULTIPLE, _LARGEST_BLOCK = 16, 1024

# Option: the field that it sets, and the feature that it turns on.
_MISSING_FEATURES = {
    "--quantization-config": ("model_config.quantization_config", "quantising weights online"),
    "--enable-lora": ("lora_config", "LoRA"),
    "--ec-transfer-config": ("ec_transfer_config", "encoder cache connectors"),
    "--weight-transfer-config": ("weight_transfer_config", "replacing weights while serving"),
    "--kv-sharing-fast-prefill": ("cache_config.kv_sharing_fast_prefill", "KV sharing"),
    "--kv-offloading-size": ("cache_config.kv_offloading_size", "KV offloading"),
    "--kv-cache-dtype-skip-layers": (
        "cache_config.kv_cache_dtype_skip_layers",
        "a main cache format for each layer",
    ),
    "--cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", "weight offloading"),
    "--offload-group-size": ("offload_config.prefetch.offload_group_size", "weight offloading"),
    "--enable-sleep-mode": ("model_config.enable_sleep_mode", "sleep mode"),
    "--enable-cumem-allocator": ("model_config.enable_cumem_allocator", "this CUDA allocator"),
    "--monokernel": ("kernel_config.monokernel", "these CUDA kernels"),
    "--enable-prompt-embeds": ("model_config.enable_prompt_embeds", "prompts given as embeddings"),
    "--enable-trace-replay": ("model_config.enable_trace_replay", "trace replay"),
    "--runner pooling": ("model_config.pooler_config", "pooling"),
    "--aux-output-config": ("aux_output_config.enabled", "returning routed experts"),
    "--watermark-config": ("watermark_config", "watermarking"),
    "--enable-batch-sharded-sampling": (
        "parallel_config.enable_batch_sharded_sampling",
        "batch-sharded sampling",
    ),
    "--enable-eplb": ("parallel_config.enable_eplb", "expert load balancing"),
    "--enable-elastic-ep": ("parallel_config.enable_elastic_ep", "elastic expert parallelism"),
    "--enable-fault-tolerance": ("parallel_config.enable_fault_tolerance", "fault tolerance"),
    "--enable-dbo or --ubatch-size": ("parallel_config.use_ubatching", "micro-batching"),
    "--attention-backend": ("attention_config.backend", "another attention backend"),
    "backend_per_kind in --attention-config": (
        "attention_config.backend_per_kind",
        "another attention backend",
    ),
    "hisparse_config in --attention-config": ("attention_config.hisparse_config", "KV offloading"),
    "use_non_causal in --attention-config": (
        "attention_config.use_non_causal",
        "non-causal attention",
    ),
}

_MISSING_LOADERS = {
    **dict.fromkeys(
        ("fastsafetensors", "instanttensor", "ipc_cache", "modelexpress"), "this CUDA loader"
    ),
    **dict.fromkeys(("pt", "npcache"), "weights in pickles, which can carry code"),
}


def refuse_unsupported(config: VllmConfig) -> None:
    if (method := config.model_config.quantization) not in (None, "ascend"):
        remedy = "Use a checkpoint in floats, in FP8 with 128 x 128 blocks, or from ModelSlim"
        raise _missing(f"--quantization {method}", "weights in this format", remedy)
    for option, (field, feature) in _MISSING_FEATURES.items():
        if attrgetter(field)(config):
            raise _missing(option, feature, "Leave it out")
    if config.model_config.use_fp64_gumbel and current_device().chip():
        raise _missing("--use-fp64-gumbel", "fp64 on an NPU", "Leave it out")
    if (transfer := config.kv_transfer_config) is not None:
        raise _missing(
            f"--kv-transfer-config ({transfer.kv_connector})",
            "KV connectors or prefill/decode disaggregation",
            "Leave it out, and let each engine do both prefill and decode",
        )
    parallel = config.parallel_config
    layers = config.model_config.hf_text_config.num_hidden_layers
    if parallel.pipeline_parallel_size > layers:
        raise ConfigurationError(
            f"--pipeline-parallel-size {parallel.pipeline_parallel_size}",
            f"the model has only {layers} layers",
            "Use fewer stages",
        )
    # Other choices are only tuning, but vLLM has already fitted its batch size to these.
    if parallel.use_batched_dp_moe:
        option = f"--all2all-backend {parallel.all2all_backend}"
        raise _missing(option, "batched expert exchange", "Leave it out")
    draft = config.speculative_config
    for loading in filter(None, (config.load_config, draft and draft.draft_load_config)):
        if loader := _MISSING_LOADERS.get(loading.load_format):
            raise _missing(f"--load-format {loading.load_format}", loader, "Leave it out")
    for variable in ("VLLM_DCP_Q_REPLICATE", "VLLM_MLA_DISABLE"):
        if getattr(envs, variable):
            raise _missing(variable, "this mode", "Unset it")


def check_paging(config: VllmConfig) -> None:
    block_size = config.cache_config.block_size
    if block_size % _BLOCK_MULTIPLE or block_size > _LARGEST_BLOCK:
        raise ConfigurationError(
            f"--block-size {block_size}",
            f"Ascend's operators take multiples of {_BLOCK_MULTIPLE} up to {_LARGEST_BLOCK}",
            "Leave it out, for 128",
        )
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    if interleave < 1 or block_size % interleave:
        raise ConfigurationError(
            f"--cp-kv-cache-interleave-size {interleave}",
            f"it does not divide the block size, {block_size}",
            "Use a divisor, such as 1",
        )


def _missing(option: str, feature: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(option, f"vllm-ascend-sfa does not support {feature}", remedy)
