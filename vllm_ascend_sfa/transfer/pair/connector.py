"""vLLM's connector hooks, passed on to the prefill, the decode and the rank."""

from operator import attrgetter
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.transfer.pair.decode import Decode
from vllm_ascend_sfa.transfer.pair.metrics import HandoverMetrics, HandoverStats, Recorder
from vllm_ascend_sfa.transfer.pair.orders import RankHandshake, StepOrders
from vllm_ascend_sfa.transfer.pair.prefill import Prefill
from vllm_ascend_sfa.transfer.pair.rank import Rank


class MooncakeConnectorV1(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.P2P
    _rank: Rank

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._recorder = Recorder()
        self._decode = Decode(may_load=self._kv_transfer_config.is_kv_consumer)
        self._prefill: Prefill | None = None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        if self._kv_transfer_config.is_kv_producer:
            ranks = [cast(RankHandshake, each).memory for each in metadata.values()]
            port = self._kv_transfer_config.kv_port
            self._prefill = Prefill(self._vllm_config, port, ranks, self._recorder)

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        """vLLM reuses a request's blocks from last to first, and only ascending ones merge."""
        take = gpu_block_pool.get_new_blocks
        gpu_block_pool.get_new_blocks = lambda num_blocks: sorted(  # type: ignore[method-assign]
            take(num_blocks), key=attrgetter("block_id")
        )

    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            self._decode.add(request)
        if params.get("do_remote_decode"):
            if self._prefill is None:
                logger.warning("A request asks for a prefill, but kv_role is kv_consumer here.")
            else:
                self._prefill.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._decode.waits(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = self._decode.positions_to_load(request, num_computed_tokens)
        return count, count > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._decode.start(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        orders = StepOrders(self._decode.take_loads())
        if self._prefill is not None:
            orders.ended = self._prefill.ended()
            orders.ends_prompt = self._prefill.ends_prompt(scheduler_output)
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if connector_output.finished_recving:
            self._decode.loaded(connector_output.finished_recving)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._decode.finish(request)
        if self._prefill is None:
            return False, None
        holds, ticket = self._prefill.finish(request, block_ids)
        return holds, ticket.params(self._kv_transfer_config.engine_id) if ticket else None

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def shutdown(self) -> None:
        if self._prefill is not None:
            self._prefill.close()

    # In each rank.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._rank = Rank(self._vllm_config, self._kv_cache_config, self._recorder)

    def get_handshake_metadata(self) -> RankHandshake:
        return RankHandshake(self._rank.memory)

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._rank.take_orders(cast(StepOrders, connector_metadata))

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._rank.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers have arrived, so graphs need no hook."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """The prefill sends nothing: decodes read."""

    def wait_for_save(self) -> None:
        self._rank.finish_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._rank.results()

    # In both, and in the HTTP server.

    def get_kv_connector_stats(self) -> HandoverStats | None:
        return self._recorder.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> HandoverStats:
        return HandoverStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> HandoverMetrics:
        return HandoverMetrics(*args, **kwargs)
