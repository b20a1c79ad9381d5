"""The speculative settings that the plugin serves: one MTP layer, run as the target is."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_dtype
from vllm_ascend_sfa.settings.declared_cache import follow_declaration, forget_mere_declaration
from vllm_ascend_sfa.settings.formats import resolve_dtype
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.settings.parsed import add_notice


def check_speculation(config: VllmConfig) -> None:
    draft, parallel = config.speculative_config, config.parallel_config
    if draft is None:
        return
    layers = getattr(draft.draft_model_config.hf_config, "num_nextn_predict_layers", 0)
    if layers != 1:
        raise _refusal(
            "method",
            f"it needs a checkpoint with one MTP layer, and num_nextn_predict_layers is {layers}",
            "Leave --speculative-config out",
        )

    forget_mere_declaration(draft.draft_model_config)
    if (asked := draft.kv_cache_dtype) is not None:  # without one of its own, it has the target's
        resolve_dtype(
            "kv_cache_dtype in --speculative-config", asked, model_dtype(config.model_config)
        )
        draft.kv_cache_dtype = follow_declaration(asked, draft.draft_model_config)

    shares_topk = layer_specs(config)[-1].model.draft_steps_share_topk
    if shares_topk and parallel.prefill_context_parallel_size > 1:
        add_notice(
            config,
            "index_share_for_mtp_iteration is off: vLLM does not share top-k between draft steps "
            "under PCP, so each step selects its own.",
        )
    if draft.enforce_eager is False and config.model_config.enforce_eager:
        add_notice(
            config, "The draft runs eagerly despite its enforce_eager, because the target does."
        )


def _refusal(key: str, cause: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(f"{key} in --speculative-config", cause, remedy)
