"""vLLM's MooncakeStoreConnector, for which `runner/shims.py` puts a `PoolRank` in each rank."""

from copy import copy

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.connector import (
    MooncakeStoreConnector,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_sfa.settings.pool import uses_fabric_memory


class AscendStoreConnector(MooncakeStoreConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        config = copy(vllm_config)
        transfer = config.kv_transfer_config = copy(config.kv_transfer_config)
        assert transfer is not None
        transfer.kv_connector_extra_config = transfer.kv_connector_extra_config | {
            "load_async": True,  # otherwise vLLM ends the engine at its first step
            "reuse_pd_transfer_engine": not uses_fabric_memory(),
        }
        super().__init__(config, role, kv_cache_config)

    @staticmethod
    def _validate_kv_cache_config(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        """vLLM refuses windows under PCP, where the plugin's ranks all hold the same rows."""
