"""What vLLM refuses outside its configuration: in the launcher, the engine core and the workers.

Its own checks are called wherever they can be reached without starting anything.
"""

from argparse import Namespace

from vllm import envs
from vllm.config import ParallelConfig, VllmConfig
from vllm.entrypoints.common import cli_args
from vllm.model_executor.model_loader import get_model_loader
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import TokenizerRegistry
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_coordinator import _validate_prefix_cache_retention_interval
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.gpu.pcp_manager import PCPManager

from vllm_ascend_sfa.errors import ConfigurationError

_BALANCERS = "--data-parallel-{multi-port-external-lb,external-lb,rank,hybrid-lb,start-rank}"


def check_front_end(parsed: Namespace) -> None:
    """A parser that comes from a plugin file is not checked, since that would run the file."""
    grammars = parsed.structured_outputs_config
    try:
        cli_args.validate_parsed_serve_args(parsed)
        plugins = parsed.tool_parser_plugin, parsed.reasoning_parser_plugin
        if not any((*plugins, grammars.reasoning_parser_plugin)):
            cli_args.validate_api_server_args(parsed)
            if name := parsed.reasoning_parser or grammars.reasoning_parser:
                ReasoningParserManager.get_reasoning_parser(name)
    except (KeyError, TypeError) as error:
        raise ValueError(error.args[0]) from None
    modes = ("auto", "slow", *TokenizerRegistry.tokenizers)
    if not parsed.skip_tokenizer_init and parsed.tokenizer_mode.lower() not in modes:
        raise ConfigurationError(
            f"--tokenizer-mode {parsed.tokenizer_mode}", "vLLM has no such mode", "Leave it out"
        )

    if parsed.headless and (parsed.api_server_count or 0) > 0:
        raise ConfigurationError(
            f"--api-server-count {parsed.api_server_count}",
            "--headless starts no API server",
            "Keep only one",
        )
    is_external = parsed.data_parallel_external_lb or parsed.data_parallel_rank is not None
    others = parsed.data_parallel_hybrid_lb + parsed.data_parallel_multi_port_external_lb
    if is_external + (others or parsed.data_parallel_start_rank is not None) > 1:
        raise ConfigurationError(
            _BALANCERS, "they choose more than one load balancing mode", "Keep only one"
        )


def check_launch(parsed: Namespace, config: VllmConfig, is_headless: bool) -> None:
    parallel = config.parallel_config
    if is_headless and parsed.data_parallel_hybrid_lb:
        raise ConfigurationError(
            "--data-parallel-hybrid-lb", "--headless starts no API server", "Keep only one"
        )
    if is_headless and parallel.data_parallel_size_local < 1:
        raise ConfigurationError(
            "--data-parallel-size-local 0", "--headless would start nothing", "Use at least 1"
        )
    if not is_headless and parallel.node_rank_within_dp > 0:
        raise ConfigurationError(
            f"--node-rank {parallel.node_rank}", "only workers run on this node", "Add --headless"
        )
    if parallel.world_size % parallel.nnodes_within_dp:
        raise ConfigurationError(
            f"--nnodes {parallel.nnodes}",
            f"an engine's {parallel.world_size} ranks do not divide evenly among its nodes",
            "Change the parallel sizes",
        )
    if (
        envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
        and not is_headless
        and _api_servers(parsed, parallel) > 1
    ):
        raise ConfigurationError(
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "it needs a single API server", "Unset it"
        )


def _api_servers(parsed: Namespace, parallel: ParallelConfig) -> int:
    if parallel.data_parallel_external_lb or parsed.data_parallel_multi_port_external_lb:
        return parsed.api_server_count or 1
    is_hybrid = parallel.data_parallel_hybrid_lb
    engines = parallel.data_parallel_size_local if is_hybrid else parallel.data_parallel_size
    return parsed.api_server_count or engines


def check_workers(config: VllmConfig) -> None:
    parallel, draft = config.parallel_config, config.speculative_config
    PCPManager.validate_config(config, supports_mm_inputs=False)
    for loading in filter(None, (config.load_config, draft.draft_load_config if draft else None)):
        get_model_loader(loading)
    engines = 1 if parallel.data_parallel_external_lb else parallel.data_parallel_size_local
    for option, listed in (
        ("--device-ids", parallel.assigned_physical_gpu_ids),
        ("--numa-bind-nodes", parallel.numa_bind_nodes if parallel.numa_bind else None),
    ):
        if listed is not None and len(listed) < (ranks := engines * parallel.local_world_size):
            cause = f"it lists {len(listed)} for the {ranks} ranks of this host"
            raise ConfigurationError(option, cause, "Give one for each rank")


def check_scheduler(config: VllmConfig, layers: list[dict[str, KVCacheLayerConfig]]) -> None:
    """The rules for prefix caching, which depend on the cache groups but not on their size."""
    groups = get_global_kv_cache_groups(config, layers)
    caches = KVCacheConfig(num_blocks=1, kv_cache_tensors=[], kv_cache_groups=groups)
    block_size, _ = resolve_kv_cache_block_sizes(caches, config)
    interval = config.cache_config.prefix_cache_retention_interval
    _validate_prefix_cache_retention_interval(interval, block_size, caches)
    if config.cache_config.enable_prefix_caching:
        algorithm = config.cache_config.prefix_caching_hash_algo
        try:
            get_hash_fn_by_name(algorithm)(b"")
        except ModuleNotFoundError as missing:
            option = f"--prefix-caching-hash-algo {algorithm}"
            raise ConfigurationError(option, str(missing).rstrip("."), "Or leave it out") from None
