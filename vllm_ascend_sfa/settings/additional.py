"""An earlier way to read `Settings`."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.parsed import settings_of


def splits_selection(config: VllmConfig) -> bool:
    return settings_of(config).enable_dsa_cp
