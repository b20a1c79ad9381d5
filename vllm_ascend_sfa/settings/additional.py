"""Earlier ways to read `Settings`."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.keys import refusal as refusal
from vllm_ascend_sfa.settings.parsed import settings_of

PORTABLE_OPERATORS_KEY = "portable_operators"


def splits_selection(config: VllmConfig) -> bool:
    return settings_of(config).enable_dsa_cp


def attention_window(config: VllmConfig, layer: int) -> int | None:
    return settings_of(config).window(layer, config.model_config.max_model_len)


def quantised_indexer_layers(config: VllmConfig) -> frozenset[int] | None:
    return settings_of(config).indexer_kv_dtype_layers
