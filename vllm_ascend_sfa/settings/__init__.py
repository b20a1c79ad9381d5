"""From vLLM's flags to settings that work: defaults, refusals and resolved cache formats."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_ascend_sfa.settings.additional import (
    asks_for_dsa_cp,
    attention_window,
    frees_past_blocks,
    splits_selection,
)
from vllm_ascend_sfa.settings.fields import ignore_fields, refuse_fields
from vllm_ascend_sfa.settings.formats import indexer_cache_format, main_cache_format
from vllm_ascend_sfa.settings.layout import check_executor, check_paging, check_stages
from vllm_ascend_sfa.settings.model import check_model
from vllm_ascend_sfa.settings.operators import forced_portable
from vllm_ascend_sfa.settings.record import OptionRecord, option_record
from vllm_ascend_sfa.settings.speculation import check_speculation
from vllm_ascend_sfa.settings.spellings import translate_spellings
from vllm_ascend_sfa.settings.upstream import ignore_keys, refuse_keys
from vllm_ascend_sfa.settings.variables import ignored_variables, refuse_variables

DEFAULT_BLOCK_SIZE = 128
_WORKER = "vllm_ascend_sfa.runner.worker.AscendSFAWorker"


def configure(config: VllmConfig) -> None:
    """Complete and check a configuration before any worker starts. vLLM may call this again."""
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = DEFAULT_BLOCK_SIZE
    record = OptionRecord()
    if config.model_config is not None:
        record = option_record(config.model_config)
        check_model(config.model_config)
        refuse_fields(config)
        refuse_variables(config)
        refuse_keys(config)
        if not record.settled:
            translate_spellings(config)
            ignore_keys(config)
            record.ignored += [*ignored_variables(), *ignore_fields(config)]
            record.settled = True
        check_paging(config)
        check_stages(config)
        check_executor(config)
        check_speculation(config)
        _check_layer_settings(config, record)
    _choose_graph_mode(config, record)

    parallel = config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = _WORKER
    parallel.disable_custom_all_reduce = True
    config.kernel_config.enable_jit_warmup = False


def _check_layer_settings(config: VllmConfig, record: OptionRecord) -> None:
    """Read now what layers read when they are built, so that a mistake stops no worker."""
    main_cache_format(config)
    indexer_cache_format(config)
    forced_portable(config)
    if asks_for_dsa_cp(config) and not splits_selection(config):
        record.notice("enable_dsa_cp changes nothing: it divides work between TP ranks.")
    layers = range(config.model_config.hf_text_config.num_hidden_layers + 1)
    if any(attention_window(config, layer) for layer in layers) and not frees_past_blocks(config):
        record.notice(
            "Layers with a window keep all their blocks: vLLM frees none under DCP, or with its "
            "hybrid cache manager off."
        )


def _choose_graph_mode(config: VllmConfig, record: OptionRecord) -> None:
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE

    asked = compilation.cudagraph_mode
    if asked == CUDAGraphMode.NONE or (asked is None and config.optimization_level == 0):
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        return
    if asked not in (None, CUDAGraphMode.FULL_DECODE_ONLY):
        # A prefill's shapes depend on its lengths.
        record.translated.append(f"cudagraph_mode {asked.name} to FULL_DECODE_ONLY")
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
