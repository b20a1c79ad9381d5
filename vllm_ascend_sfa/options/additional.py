"""The plugin's keys in `--additional-config`."""

from difflib import get_close_matches
from typing import Any

from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError

PORTABLE_OPERATORS_KEY = "portable_operators"
KEYS = ("enable_dsa_cp", "indexer_kv_dtype_layers", "max_attention_window", PORTABLE_OPERATORS_KEY)

# vllm-ascend's switches for the 8-bit caches.
BOTH_C8, MAIN_C8, INDEXER_C8 = "enable_sparse_c8", "enable_sparse_sfa_c8", "enable_sparse_li_c8"

# vllm-ascend has had these both at the top level and in a section.
_SECTIONS = {
    "ascend_compilation_config": ("enable_npugraph_ex", "enable_static_kernel", "fuse_muls_add"),
    "scheduler_config": ("enable_balance_scheduling", "recompute_scheduler_enable"),
}
TUNING_KEYS = (
    "c8_enable_reshape_optim",
    "c8_reshape_optim_enabled",
    "enable_cpu_binding",
    "enable_flashcomm1",
    "enable_fused_mc2",
    "enable_mc2_hierarchy_comm",
    "enable_mlapo",
    "enable_pcp_embedding_lmhead_weight_sharding",
    "enable_pcp_o_proj_weight_sharding",
    "enable_prefill_mc2",
    "enable_shared_expert_dp",
    "layer_sharding",
    "mc2_comm_alg",
    "multistream_overlap_shared_expert",
    "rot_path",
    "sfa_dcp_force_tmajor_restore",
    "weight_nz_mode",
    *(key for keys in _SECTIONS.values() for key in keys),
    *(f"{section}.{key}" for section, keys in _SECTIONS.items() for key in keys),
)


def given_keys(config: VllmConfig) -> dict[str, Any]:
    """The keys and their values, with those of a section as "section.key"."""
    if not isinstance(config.additional_config, dict):
        raise ConfigurationError("--additional-config", "it is not an object", "Write it as {...}")
    given = {}
    for key, value in config.additional_config.items():
        if key not in _SECTIONS:
            given[str(key)] = value
        elif isinstance(value, dict):
            given |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            raise refusal(key, f"{value!r} is not an object", "Write it as {...}")
    return given


def refuse_unknown_keys(config: VllmConfig) -> None:
    known = (*KEYS, BOTH_C8, MAIN_C8, INDEXER_C8, *TUNING_KEYS)
    for key in given_keys(config):
        if key not in known:
            nearest = get_close_matches(key, (*known, *_SECTIONS), n=1) or KEYS
            raise refusal(
                repr(key),
                "vllm-ascend-sfa has no such key",
                f"Use {' or '.join(nearest)}, or leave it out",
            )


def switch(config: VllmConfig, key: str) -> bool | None:
    """A key that is true or false. None where it is not given."""
    value = config.additional_config.get(key)
    if not isinstance(value, bool | None):
        raise refusal(key, f"{value!r} is not a boolean", "Use true or false")
    return value


def splits_selection(config: VllmConfig) -> bool:
    """Whether the ranks of a TP group share out the indexer's queries."""
    return bool(switch(config, "enable_dsa_cp")) and config.parallel_config.tensor_parallel_size > 1


def attention_window(config: VllmConfig, layer: int) -> int | None:
    """How many positions a layer sees, by its number in the whole model. None is all of them."""
    pattern = config.additional_config.get("max_attention_window")
    if not isinstance(pattern, list | tuple):
        pattern = [pattern]
    if not pattern or not all(size is None or _is_integer(size) for size in pattern):
        raise refusal(
            "max_attention_window",
            f"{pattern!r} is not a list of window sizes",
            "Write it like [4096, 0], where 0 is no window",
        )
    size = pattern[layer % len(pattern)]
    return size if size is not None and 0 < size < config.model_config.max_model_len else None


def frees_past_blocks(config: VllmConfig) -> bool:
    """Whether vLLM's cache manager can take back the blocks that have left a window."""
    sharded = config.parallel_config.decode_context_parallel_size > 1
    return not sharded and not config.scheduler_config.disable_hybrid_kv_cache_manager


def quantised_indexer_layers(config: VllmConfig) -> frozenset[int] | None:
    """The layers to which `indexer_kv_dtype` applies. None is all of them."""
    layers = config.additional_config.get("indexer_kv_dtype_layers")
    if layers is None:
        return None
    model = config.model_config.hf_text_config
    count = model.num_hidden_layers + (getattr(model, "num_nextn_predict_layers", 0) or 0)
    is_list = isinstance(layers, list | tuple)
    if not is_list or not all(_is_integer(layer) and 0 <= layer < count for layer in layers):
        raise refusal(
            "indexer_kv_dtype_layers",
            f"{layers!r} is not a list of this model's layers",
            f"List numbers from 0 to {count - 1}",
        )
    return frozenset(layers)


def refusal(key: str, cause: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(f"{key} in --additional-config", cause, remedy)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
