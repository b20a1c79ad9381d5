"""From vLLM's flags to settings that work: defaults, refusals and resolved cache formats."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.options.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.options.model import check_model
from vllm_ascend_sfa.options.refusals import refuse_unsupported

DEFAULT_BLOCK_SIZE = 128
_WORKER = "vllm_ascend_sfa.worker.worker.AscendSFAWorker"


def configure(config: VllmConfig) -> None:
    """Complete and check a configuration before any worker starts. vLLM may call this again."""
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = DEFAULT_BLOCK_SIZE
    if config.model_config is not None:
        check_model(config.model_config)
        refuse_unsupported(config)
        main_cache_format(config)
        indexer_cache_format(config)
    _choose_graph_mode(config)

    parallel = config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = _WORKER
    parallel.disable_custom_all_reduce = True
    # vLLM turns both on for GLM. The first widens q_b_proj, and PCP refuses the second.
    if parallel.decode_context_parallel_size > 1 and (
        parallel.dcp_q_replicate or parallel.dcp_comm_backend != "ag_rs"
    ):
        logger.info("dcp_q_replicate and dcp_comm_backend are ignored: DCP has one exchange here.")
    parallel.dcp_q_replicate = False
    parallel.dcp_comm_backend = "ag_rs"
    config.kernel_config.enable_jit_warmup = False


def _choose_graph_mode(config: VllmConfig) -> None:
    compilation = config.compilation_config
    if compilation.mode not in (None, CompilationMode.NONE):
        logger.warning("The compilation mode is ignored: the model does not use torch.compile.")
    compilation.mode = CompilationMode.NONE

    asked = compilation.cudagraph_mode
    if asked == CUDAGraphMode.NONE or (asked is None and config.optimization_level == 0):
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        return
    if asked not in (None, CUDAGraphMode.FULL_DECODE_ONLY):
        logger.warning(
            "cudagraph_mode %s runs as FULL_DECODE_ONLY: a prefill's shapes depend on its lengths.",
            asked.name,
        )
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
