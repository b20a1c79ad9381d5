"""The plugin's keys in `--additional-config`."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.upstream_keys import OLD_DSA_CP, SECTIONS

PORTABLE_OPERATORS_KEY = "portable_operators"
KEYS = ("enable_dsa_cp", "indexer_kv_dtype_layers", "max_attention_window", PORTABLE_OPERATORS_KEY)
_BOOLEAN = TypeAdapter(bool)


def given_keys(config: VllmConfig) -> dict[str, Any]:
    """The keys and their values, with those of a section as "section.key"."""
    if not isinstance(config.additional_config, dict):
        raise ConfigurationError("--additional-config", "it is not an object", "Write it as {...}")
    given = {}
    for key, value in config.additional_config.items():
        if key not in SECTIONS:
            given[str(key)] = value
        elif isinstance(value, dict):
            given |= {f"{key}.{inner}": each for inner, each in value.items()}
        elif value is not None:
            raise refusal(key, f"{value!r} is not an object", "Write it as {...}")
    return given


def as_boolean(value: Any) -> bool | None:
    """Read as vllm-ascend reads it, whose own scripts also write "True". None if it is neither."""
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        return None


def switch(config: VllmConfig, key: str) -> bool | None:
    """A key that is true or false. None where it is not given."""
    if (value := config.additional_config.get(key)) is None:
        return None
    if (is_on := as_boolean(value)) is None:
        raise refusal(key, f"{value!r} is not a boolean", "Use true or false")
    return is_on


def asks_for_dsa_cp(config: VllmConfig) -> bool:
    new, old = switch(config, "enable_dsa_cp"), switch(config, OLD_DSA_CP)
    if {new, old} == {True, False}:
        raise refusal(OLD_DSA_CP, "it disagrees with enable_dsa_cp", "Keep only one")
    return bool(new or old)


def splits_selection(config: VllmConfig) -> bool:
    """Whether the ranks of a TP group share out the indexer's queries."""
    return asks_for_dsa_cp(config) and config.parallel_config.tensor_parallel_size > 1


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
