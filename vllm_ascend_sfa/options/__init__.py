"""From vLLM's flags to settings that work: defaults, refusals and resolved cache formats."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.options.additional import (
    attention_window,
    frees_past_blocks,
    refuse_unknown_keys,
    splits_selection,
)
from vllm_ascend_sfa.options.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.options.model import check_model
from vllm_ascend_sfa.options.operators import forced_portable
from vllm_ascend_sfa.options.refusals import refuse_unsupported
from vllm_ascend_sfa.options.speculation import check_speculation

DEFAULT_BLOCK_SIZE = 128
_WORKER = "vllm_ascend_sfa.worker.worker.AscendSFAWorker"


def configure(config: VllmConfig) -> None:
    """Complete and check a configuration before any worker starts. vLLM may call this again."""
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = DEFAULT_BLOCK_SIZE
    if config.model_config is not None:
        check_model(config.model_config)
        refuse_unsupported(config)
        check_speculation(config)
        _check_layer_settings(config)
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


def _check_layer_settings(config: VllmConfig) -> None:
    """Read now what layers read when they are built, so that a mistake stops no worker."""
    refuse_unknown_keys(config)
    main_cache_format(config)
    indexer_cache_format(config)
    forced_portable(config)
    if not splits_selection(config) and config.additional_config.get("enable_dsa_cp"):
        logger.info("enable_dsa_cp changes nothing: it divides work between TP ranks.")
    layers = range(config.model_config.hf_text_config.num_hidden_layers + 1)
    if any(attention_window(config, layer) for layer in layers) and not frees_past_blocks(config):
        logger.info(
            "Layers with a window keep all their blocks: vLLM frees none under DCP, or with its "
            "hybrid cache manager off."
        )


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
