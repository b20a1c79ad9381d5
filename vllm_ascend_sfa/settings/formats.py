"""The cache dtype flags, resolved into formats."""

import torch
from vllm.config import VllmConfig
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_ascend_sfa.cache.formats import C8_DTYPES, FP8, CacheFormat, indexer_format, main_format
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_dtype
from vllm_ascend_sfa.settings.keys import refusal
from vllm_ascend_sfa.settings.parsed import settings_of

_MAIN_OPTION = "--kv-cache-dtype"
_DRAFT_OPTION = "kv_cache_dtype in --speculative-config"
_INDEXER_OPTION = "indexer_kv_dtype in --attention-config"
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class _Int8CacheDtype:
    name = "int8"

    def torch_dtype(self) -> torch.dtype:
        return torch.int8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register_int8_cache_dtype() -> None:
    if not is_known_kv_cache_dtype(_Int8CacheDtype.name):
        register_kv_cache_dtype(_Int8CacheDtype.name)(_Int8CacheDtype)


def main_cache_format(config: VllmConfig) -> CacheFormat:
    """The format of the model that `config` builds. vLLM hands the draft a copy with its own."""
    asked = config.cache_config.cache_dtype
    return main_format(resolve_dtype(_MAIN_OPTION, asked, model_dtype(config.model_config)))


def draft_cache_format(config: VllmConfig) -> CacheFormat:
    """The draft's main cache, from the target's `config` or from the draft's copy."""
    draft = config.speculative_config
    if draft is None or draft.kv_cache_dtype is None:
        return main_cache_format(config)
    return main_format(
        resolve_dtype(_DRAFT_OPTION, draft.kv_cache_dtype, model_dtype(config.model_config))
    )


def indexer_cache_format(config: VllmConfig, layer: int | None = None) -> CacheFormat:
    """The format of one layer, by its number in the whole model, or the one that was asked for."""
    unquantised = model_dtype(config.model_config)
    dtype = resolve_dtype(_INDEXER_OPTION, config.attention_config.indexer_kv_dtype, unquantised)
    layers = settings_of(config).indexer_kv_dtype_layers
    if layers and dtype == unquantised:
        remedy = f"Set {_INDEXER_OPTION} to int8"
        raise refusal("indexer_kv_dtype_layers", "no 8-bit type is chosen for them", remedy)
    if layers is None:
        layers = getattr(config.quant_config, "indexer_c8_layers", None)  # the checkpoint's choice
    return indexer_format(
        dtype if layer is None or layers is None or layer in layers else unquantised
    )


def refuse_fp8_caches(config: VllmConfig, chip: str | None) -> None:
    """On a chip that has no operators for them."""
    for option, resolve in (
        (_MAIN_OPTION, main_cache_format),
        (_DRAFT_OPTION, draft_cache_format),
        (_INDEXER_OPTION, indexer_cache_format),
    ):
        if chip in ("A2", "A3") and resolve(config).dtype == FP8:
            raise ConfigurationError(
                option, f"{chip} has no fp8 operators, which came with Ascend 950", "Use int8"
            )


def resolve_dtype(option: str, asked: str, unquantised: torch.dtype) -> torch.dtype:
    model_name = str(unquantised).removeprefix("torch.")
    if _SHORT_NAMES.get(asked, asked) in ("auto", model_name):
        return unquantised
    if asked not in C8_DTYPES:
        raise ConfigurationError(
            option, f"a {model_name} model has no {asked!r} cache format", "Use auto, int8 or fp8"
        )
    return C8_DTYPES[asked]
