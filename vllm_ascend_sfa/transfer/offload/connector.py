"""vLLM's OffloadingConnector, with the plugin's copies in the place of its CUDA ones."""

from typing import cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import (
    OffloadingConnectorWorker,
)
from vllm.distributed.parallel_state import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from vllm_ascend_sfa.settings.offload import check_room
from vllm_ascend_sfa.transfer.offload.rank import RankOffload
from vllm_ascend_sfa.transfer.planes import cache_planes


class _Worker(OffloadingConnectorWorker):
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        spec = cast(CPUOffloadingSpec, self.spec)
        # The scheduler counts the chunks from the first stage's blocks, and others differ in size.
        sizes = spec.num_chunks, spec.kv_bytes_per_chunk
        chunks, chunk_bytes = get_pp_group().broadcast_object(sizes)
        check_room(chunks, chunk_bytes)
        planes = cache_planes(self.vllm_config, self.kv_cache_config)
        self.worker = rank = RankOffload(planes, chunks, spec.blocks_per_chunk)
        self._kv_caches = rank.shown_caches(len(spec.config.groups))


class OffloadingConnector(offloading_connector.OffloadingConnector):
    connector_worker: OffloadingConnectorWorker | None

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if self.connector_worker is not None:
            self.connector_worker = _Worker(
                self.connector_worker.spec, vllm_config, kv_cache_config
            )

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """The planes have their own."""
