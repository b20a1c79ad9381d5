"""The class of every environment variable of vLLM's. A `*` in a name stands for any letters."""

import os
from fnmatch import fnmatchcase
from importlib.util import find_spec

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.classes import (
    Harmless,
    Ignored,
    Refused,
    SettingClass,
    Works,
    other_than,
)
from vllm_ascend_sfa.settings.hints import HINT_VARIABLES
from vllm_ascend_sfa.settings.upstream_keys import FLASHCOMM_VARIABLE

VARIABLE_CLASSES: list[SettingClass] = [
    Works(
        "VLLM_PP_LAYER_PARTITION",
        "tests/e2e/test_pipelines_and_windows.py::test_a_stage_starts_on_a_layer_that_reuses_topk",
    ),
    Works(
        """VLLM_BATCH_INVARIANT VLLM_KV_CACHE_LAYOUT VLLM_COMPUTE_NANS_IN_LOGITS
        VLLM_RAISE_ON_LOGIT_NANS VLLM_CUSTOM_SCOPES_FOR_PROFILING""",
        "tests/e2e/test_rare_settings.py::test_rare_settings_leave_the_answers_as_they_are",
    ),
    Works(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "tests/ut/settings/test_model.py"
        "::test_the_longest_context_is_the_length_of_vllms_rope_tables",
    ),
    Works(
        "VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
        "tests/e2e/test_rare_settings.py::test_the_samplers_settings_shape_what_is_sampled",
    ),
    Works("VLLM_PLUGINS VLLM_TARGET_DEVICE", "tests/ut/test_discovery.py"),
    Works("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "tests/ut/transfer/test_handover_protocol.py"),
    Harmless(
        "VLLM_MOONCAKE_STORE_* VLLM_MOONCAKE_LOAD_* VLLM_MOONCAKE_DISK_* MOONCAKE_*",
        "it tunes vLLM's client of the pool, whatever the bytes are",
    ),
    Harmless(
        """VLLM_MAIN_CUDA_VERSION MAX_JOBS NVCC_THREADS VLLM_USE_PRECOMPILED* VLLM_SKIP_*_SUFFIX
        VLLM_DOCKER_BUILD_CONTEXT VLLM_BUILD_* VLLM_IMAGE_TAG CMAKE_BUILD_TYPE VERBOSE CUDA_HOME""",
        "it belongs to vLLM's own build",
    ),
    Harmless(
        """VLLM_HOST_IP VLLM_PORT VLLM_LOOPBACK_IP VLLM_RPC_BASE_PATH LD_LIBRARY_PATH LOCAL_RANK
        CUDA_VISIBLE_DEVICES VLLM_WORKER_* VLLM_ENGINE_READY_TIMEOUT_S VLLM_RAY_* VLLM_DP_*
        VLLM_ENABLE_V1_MULTIPROCESSING VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_PROCESS_NAME_PREFIX
        VLLM_MQ_MAX_CHUNK_BYTES_MB VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_USE_SPINLOOP_EXT
        VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_PP_TRANSPORT""",
        "it says how processes start and reach each other",
    ),
    Harmless(
        """VLLM_CONFIG_ROOT VLLM_CACHE_ROOT VLLM_ASSETS_CACHE* VLLM_USE_MODELSCOPE S3_*
        VLLM_MODEL_REDIRECT_PATH""",
        "it says where files come from",
    ),
    Harmless(
        """VLLM_CONFIGURE_LOGGING VLLM_LOGGING_* VLLM_LOG_* NO_COLOR FORCE_COLOR VLLM_DEBUG_LOG_*
        VLLM_DISABLE_LOG_LOGO VLLM_REQUEST_BODY_LOG_LEVEL VLLM_USAGE_* VLLM_NO_USAGE_STATS
        VLLM_DO_NOT_TRACK VLLM_TRACE_FUNCTION VLLM_GC_DEBUG VLLM_DEBUG_WORKSPACE
        VLLM_DEBUG_MFU_METRICS VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_NVTX_SCOPES_FOR_PROFILING
        VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES""",
        "it says what is logged or exported",
    ),
    Harmless(
        """VLLM_USE_FASTOKENS VLLM_CHAT_TEMPLATE_* VLLM_API_KEY VLLM_HTTP_* VLLM_SERVER_DEV_MODE
        VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_MAX_N_SEQUENCES VLLM_MAX_COMPLETION_PROMPTS
        VLLM_MAX_STOP_* VLLM_MAX_TOKENIZE_TOKENS VLLM_USE_RUST_BENCH VLLM_RUST_FRONTEND_PATH
        VLLM_V1_OUTPUT_PROC_CHUNK_SIZE VLLM_V1_USE_OUTLINES_CACHE VLLM_XGRAMMAR_CACHE_MB
        VLLM_REGEX_COMPILATION_TIMEOUT_S VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_TOOL_*
        VLLM_ENFORCE_STRICT_TOOL_CALLING VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_ENABLE_COHERE_API
        VLLM_ENABLE_RESPONSES_API_STORE VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT
        VLLM_SYSTEM_START_DATE VLLM_SKIP_MODEL_NAME_VALIDATION""",
        "only the front end or the scheduler reads it",
    ),
    Harmless(
        """VLLM_*_FETCH_TIMEOUT VLLM_MEDIA_* VLLM_MAX_MEDIA_* VLLM_MAX_AUDIO_* VLLM_MAX_IMAGE_PIXELS
        VLLM_MAX_EMBED_DECODE_BYTES VLLM_VIDEO_LOADER_BACKEND VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
        VLLM_GPT_OSS_* VLLM_KIMI_* VLLM_STEP5_* VLLM_COHERE2_* VLLM_DISABLE_DSV4_* VLLM_GDN_*
        VLLM_ENABLE_FLA_* VLLM_SSM_* VLLM_ALLOW_CHUNKED_LOCAL_ATTN_* VLLM_USE_HW_AGNOSTIC""",
        "only other models read it",
    ),
    Harmless(
        """VLLM_LORA_* VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_NIXL_* VLLM_P2P_* VLLM_EC_*
        VLLM_MOONCAKE_BOOTSTRAP_PORT VLLM_MOONCAKE_CONNECTOR_TIMEOUT VLLM_WEIGHT_OFFLOADING_*
        VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_ELASTIC_EP_DRAIN_REQUESTS VLLM_DBO_*
        VLLM_ADAPTIVE_VERIFICATION_* VLLM_FASTSAFETENSORS_* VLLM_TEST_FORCE_LOAD_FORMAT""",
        "it tunes a feature that is refused",
    ),
    Harmless(
        """VLLM_FLOAT32_MATMUL_PRECISION VLLM_USE_LAYERNAME VLLM_ENABLE_CUDAGRAPH_GC
        VLLM_RANDOMIZE_DP_DUMMY_INPUTS""",
        "vLLM applies it in code that is the same on every device",
    ),
    Harmless(
        "VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_DEEP_GEMM_E8M0",
        "vLLM sets it by itself, for code that does not run here",
    ),
    # Other devices.
    Ignored("""VLLM_ROCM_* VLLM_CPU_* VLLM_ZENTORCH_* VLLM_XPU_* VLLM_XLA_* VLLM_TPU_* VLLM_WSL2_*
        VLLM_*CUDA_COMPATIBILITY* VLLM_CUDART_SO_PATH VLLM_CONFIDENTIAL_COMPUTE
        VLLM_GPU_SYNC_CHECK VLLM_USE_LOCALITY_DOMAINS"""),
    # GPU kernels and collectives, and the layers and memory profile that this plugin replaces.
    Ignored("""VLLM_*FLASHINFER* VLLM_*USE_DEEP_GEMM VLLM_*DEEP_GEMM_TMA_* VLLM_DEEP_GEMM_*
        VLLM_*TRITON* VLLM_*NCCL* VLLM_MARLIN_* VLLM_HUMMING_* VLLM_DEEPEP* VLLM_MORI_* VLLM_B12X_*
        VLLM_MXFP* VLLM_FP8_MOE_* VLLM_MOE_SKIP_PADDING VLLM_MOE_LOCALIZE_BACKFILL VLLM_USE_FUSED_*
        VLLM_SPARSE_INDEXER_* VLLM_USE_DIRECT_DCP_* VLLM_ALLREDUCE_* VLLM_SKIP_P2P_CHECK
        VLLM_DISABLED_KERNELS VLLM_USE_OINK_OPS VLLM_ENABLE_HPC_OPS VLLM_ENABLE_GEMM_RS
        VLLM_SKINNY_GEMM_* VLLM_STRICT_QUANT_SCHEME VLLM_TUNED_CONFIG_FOLDER
        VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE VLLM_*SHARED_EXPERTS_STREAM* VLLM_MULTI_STREAM_*
        VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_REPLICATE_EMBED VLLM_ENABLE_STARTUP_PLAN
        VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_KV_OFFLOAD_*"""),
    Ignored("VLLM_RELOAD_MODE"),  # see runner/shims.py
    # torch.compile.
    Ignored("""VLLM_*_COMPILE VLLM_COMPILE_* VLLM_DISABLE_COMPILE_CACHE VLLM_*_AOT_LOAD
        VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_BYTECODE_HOOK VLLM_ENABLE_INDUCTOR_*
        VLLM_PATTERN_MATCH_DEBUG VLLM_DEBUG_DUMP_PATH"""),
    Refused("VLLM_DCP_Q_REPLICATE VLLM_MLA_DISABLE", "this mode"),
    Refused("VLLM_DISTRIBUTED_USE_SPLIT_GROUP", "split groups, which vLLM builds with NCCL only"),
    Refused("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "made-up routing"),
    Refused(
        "VLLM_USE_RUST_FRONTEND",
        "the Rust front end, which skips the checks that keep a request from ending the engine",
    ),
    Refused("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "elastic expert parallelism"),
    Refused("VLLM_GPU_NIC_PCIE_MAPPING VLLM_NIC_SELECTION_VARS", "choosing NICs by a GPU's bus"),
    Refused("VLLM_KV_CACHE_LAYOUT", "the layout {value}", other_than(None, "LBNHC", "NHD")),
    Refused(
        "VLLM_PP_TRANSPORT",
        "a GPU's copy engines",
        lambda mode, config: (
            mode == "copy_engine" and config.parallel_config.pipeline_parallel_size > 1
        ),
    ),
    Refused(
        "VLLM_NVTX_SCOPES_FOR_PROFILING",
        "NVTX ranges without the nvtx package",
        lambda on, _: on and not find_spec("nvtx"),
    ),
]


def variables_of(kind: SettingClass) -> list[str]:
    patterns = kind.names.split()
    return [
        name
        for name in envs.environment_variables
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    ]


def refuse_variables(config: VllmConfig) -> None:
    for kind in VARIABLE_CLASSES:
        if isinstance(kind, Refused):
            for name in variables_of(kind):
                kind.check(getattr(envs, name), config, name, "Unset it")


def refuse_the_old_runner() -> None:
    """vLLM refuses this too, but under a traceback, and before it has a configuration."""
    if (value := os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "1")) != "1":
        raise ConfigurationError(
            f"VLLM_USE_V2_MODEL_RUNNER={value}",
            "vLLM has removed its first model runner",
            "Unset it: everything here runs on the second",
        )


def ignored_variables() -> list[str]:
    kinds = [kind for kind in VARIABLE_CLASSES if isinstance(kind, Ignored)]
    ignored = {name for kind in kinds for name in variables_of(kind)}
    read = {*HINT_VARIABLES, FLASHCOMM_VARIABLE}
    upstreams = [name for name in vllm_ascend_variables() if name not in read]
    return [*upstreams, *sorted(ignored & os.environ.keys())]


def vllm_ascend_variables() -> dict[str, str]:
    """The variables that are set for vllm-ascend."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("VLLM_ASCEND_") and not name.startswith("VLLM_ASCEND_SFA_")
    }
