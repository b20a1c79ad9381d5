"""vLLM options that the plugin cannot honour."""

from collections.abc import Iterator
from operator import attrgetter

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError

# The vendor's paged operators take these block sizes.
_BLOCK_MULTIPLE, _LARGEST_BLOCK = 16, 1024

# Option: the field that it sets, and the feature that it turns on.
_MISSING_FEATURES = {
    "--quantization": ("model_config.quantization", "loading quantised weights"),
    "--enable-lora": ("lora_config", "LoRA"),
    "--kv-transfer-config": ("kv_transfer_config", "KV transfer"),
    "--kv-offloading-size": ("cache_config.kv_offloading_size", "KV offloading"),
    "--kv-cache-dtype-skip-layers": (
        "cache_config.kv_cache_dtype_skip_layers",
        "a main cache format for each layer",
    ),
    "--cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", "weight offloading"),
    "--offload-group-size": ("offload_config.prefetch.offload_group_size", "weight offloading"),
    "--enable-sleep-mode": ("model_config.enable_sleep_mode", "sleep mode"),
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
    "use_non_causal in --attention-config": (
        "attention_config.use_non_causal",
        "non-causal attention",
    ),
}


def refuse_unsupported(config: VllmConfig) -> None:
    for error in _problems(config):
        raise error


def _problems(config: VllmConfig) -> Iterator[ConfigurationError]:
    for option, (field, feature) in _MISSING_FEATURES.items():
        if attrgetter(field)(config):
            yield _missing(option, feature, "Leave it out")
    parallel = config.parallel_config
    if config.load_config.load_format == "fastsafetensors":
        yield _missing("--load-format fastsafetensors", "this CUDA loader", "Leave it out")
    for variable in ("VLLM_DCP_Q_REPLICATE", "VLLM_MLA_DISABLE", "VLLM_BATCH_INVARIANT"):
        if getattr(envs, variable):
            yield _missing(variable, "this mode", "Unset it")

    block_size = config.cache_config.block_size
    if block_size % _BLOCK_MULTIPLE or block_size > _LARGEST_BLOCK:
        yield ConfigurationError(
            f"--block-size {block_size}",
            f"Ascend's operators take multiples of {_BLOCK_MULTIPLE} up to {_LARGEST_BLOCK}",
            "Leave it out, for 128",
        )
    interleave = parallel.cp_kv_cache_interleave_size
    if interleave < 1 or block_size % interleave:
        yield ConfigurationError(
            f"--cp-kv-cache-interleave-size {interleave}",
            f"it does not divide the block size, {block_size}",
            "Use a divisor, such as 1",
        )
    if parallel.dcp_kv_cache_interleave_size not in (1, interleave):
        yield ConfigurationError(
            "--dcp-kv-cache-interleave-size",
            "vLLM does not pass it on to the cache",
            "Use --cp-kv-cache-interleave-size",
        )


def _missing(option: str, feature: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(option, f"vllm-ascend-sfa does not support {feature}", remedy)
