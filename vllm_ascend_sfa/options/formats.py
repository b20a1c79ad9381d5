"""The cache dtype flags, resolved into formats."""

import torch
from vllm.config import VllmConfig
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_ascend_sfa.cache.formats import CacheFormat, indexer_format, main_format
from vllm_ascend_sfa.errors import ConfigurationError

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
    asked = config.cache_config.cache_dtype
    return main_format(_resolve("--kv-cache-dtype", asked, config.model_config.dtype))


def indexer_cache_format(config: VllmConfig) -> CacheFormat:
    asked = config.attention_config.indexer_kv_dtype
    option = "indexer_kv_dtype in --attention-config"
    return indexer_format(_resolve(option, asked, config.model_config.dtype))


def _resolve(option: str, asked: str, model_dtype: torch.dtype) -> torch.dtype:
    model_name = str(model_dtype).removeprefix("torch.")
    if asked == "int8":
        return torch.int8
    if _SHORT_NAMES.get(asked, asked) in ("auto", model_name):
        return model_dtype
    raise ConfigurationError(
        option, f"a {model_name} model has no {asked!r} cache format", "Use auto or int8"
    )
