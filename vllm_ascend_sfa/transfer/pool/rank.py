"""One rank's client of the pool: vLLM's, with the plugin's keys and planes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.data import ChunkedTokenDatabase
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.layout import KeyMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import MooncakeStoreWorker
from vllm.distributed.parallel_state import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from vllm_ascend_sfa.cache.spec import SparseCacheSpec
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.pool import pool_config, uses_fabric_memory
from vllm_ascend_sfa.transfer.endpoint import Endpoint
from vllm_ascend_sfa.transfer.planes import cache_planes, memory_region
from vllm_ascend_sfa.transfer.pool.keys import namespace
from vllm_ascend_sfa.transfer.pool.service import Service


class PoolRank(MooncakeStoreWorker):
    """Ranks that hold the same rows share one key for a block, and take turns to store it."""

    tp_rank: int

    def __init__(self, config: VllmConfig, caches: KVCacheConfig) -> None:
        self._config, self._endpoint = config, None
        # Over the fabric, the store needs an engine of its own, and nothing is registered.
        if not uses_fabric_memory():
            self._endpoint = Endpoint(current_device().mooncake_protocol)
            self._endpoint.share()
        try:
            super().__init__(config, caches)
        except RuntimeError as error:
            raise ConfigurationError(
                "MOONCAKE_CONFIG_PATH",
                f"this rank did not join the pool at {pool_config().master_server_address} "
                f"({error})",
                "See Mooncake's log above, and check that mooncake_master runs there",
            ) from error
        # vLLM would register the whole allocation, which is not aligned.
        self._reuse_pd_transfer_engine = True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._capacity_only:
            return
        planes = cache_planes(self._config, self._kv_cache_config)
        if self._endpoint is not None:
            self._endpoint.offer(*memory_region(planes))
        self.store_service = Service(self.store, planes[0].pages.device.index or 0)
        by_layer: dict[str, Any] = defaultdict(list)
        for plane in planes:
            by_layer[plane.layer].append(plane.pages)
        super().register_kv_caches(by_layer)

    def close(self) -> None:
        super().close()
        if self._endpoint is not None:
            self._endpoint.stop_sharing()

    def _group_tp_replication_factor(self, group: KVCacheGroup) -> int:
        return cast(int, self.tp_size * self.pcp_size // self.dcp_size)

    def _build_token_databases(
        self, metadata: KeyMetadata, plans: Any
    ) -> list[ChunkedTokenDatabase]:
        # From here on vLLM reads this as the rank's turn. DCP takes PCP ranks first, then TP ranks.
        self.tp_rank = (self.tp_rank * self.pcp_size + self.pcp_rank) // self.dcp_size
        groups = [
            {name: cast(SparseCacheSpec, group.kv_cache_specs[name]) for name in group.layer_names}
            for group in self._kv_cache_groups
        ]
        # vLLM names the model by its folder, and leaves out what decides the meaning of the bytes.
        name = namespace(self._config, groups)
        return super()._build_token_databases(replace(metadata, model_name=name, pcp_rank=0), plans)

    def _init_lookup_key_prefixes(self) -> None:
        """A block is there once every DCP rank of every stage has its part."""
        shards = [(0, 0, shard, self.pp_rank) for shard in range(self.dcp_size)]
        stages: list[Any] = [[db.store_layout.lookup_key_prefixes(shards) for db in self.token_dbs]]
        if self.pp_size > 1:
            own, stages = stages[0], stages * self.pp_size
            torch.distributed.all_gather_object(stages, own, group=get_pp_group().cpu_group)
        self._lookup_key_prefixes = tuple(sum(group, ()) for group in zip(*stages, strict=True))
