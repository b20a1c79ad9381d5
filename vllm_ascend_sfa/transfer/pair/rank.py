"""One rank of a prefill or a decode: it offers its planes, and carries out each step's orders."""

from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.transfer.identity import engine_identity
from vllm_ascend_sfa.transfer.pair.link import Link
from vllm_ascend_sfa.transfer.pair.messages import PlaneAddress, RankMemory
from vllm_ascend_sfa.transfer.pair.metrics import Recorder
from vllm_ascend_sfa.transfer.pair.orders import Load, StepOrders
from vllm_ascend_sfa.transfer.pair.reader import Reader
from vllm_ascend_sfa.transfer.pair.runs import Placement
from vllm_ascend_sfa.transfer.planes import CachePlane, cache_planes, memory_region


class Rank:
    def __init__(self, config: VllmConfig, caches: KVCacheConfig, recorder: Recorder) -> None:
        planes, parallel = cache_planes(config, caches), config.parallel_config
        self._device_index = planes[0].pages.device.index or 0
        self._drafts = config.speculative_config is not None
        self._link = Link(current_device().mooncake_protocol, *memory_region(planes))
        self.memory = RankMemory(self._link.session, {each.name: _address(each) for each in planes})
        number = parallel.data_parallel_index * parallel.world_size + parallel.rank
        identity = engine_identity(config)
        self._reader = Reader(self._link, self.memory.planes, identity, number, recorder)
        self._loads: list[tuple[Load, torch.Event]] = []
        self._ended: set[str] = set()
        self._ends_prompt = False

    def take_orders(self, orders: StepOrders) -> None:
        """Before the step's launches."""
        self._ended.update(orders.ended)
        self._ends_prompt = orders.ends_prompt
        if orders.loads:
            # An earlier step's draft may still write to blocks whose request has finished.
            earlier_steps = torch.accelerator.current_stream().record_event()
            self._loads += [(load, earlier_steps) for load in orders.loads]

    def start_loads(self) -> None:
        while self._loads:
            load, earlier_steps = self._loads.pop(0)
            self._reader.start(load, partial(self._prepare_thread, earlier_steps))

    def finish_step(self) -> None:
        """A step's output leaves once its tokens are sampled, when the draft has yet to write."""
        if self._ends_prompt and self._drafts:
            torch.accelerator.current_stream().synchronize()

    def results(self) -> KVConnectorTransferResults:
        loads, ended, self._ended = self._reader.results(), self._ended, set()
        failed = {name for name, succeeded in loads.items() if not succeeded}
        return KVConnectorTransferResults(ended, set(loads), failed)

    def _prepare_thread(self, earlier_steps: torch.Event) -> None:
        # Each thread has its own current device, and Mooncake uses the caller's.
        current_device().activate(self._device_index)
        earlier_steps.synchronize()


def _address(plane: CachePlane) -> PlaneAddress:
    placement = Placement.of(plane.layout)
    shard = get_dcp_group().rank_in_group if placement.shards > 1 else 0
    return PlaneAddress(plane.group, placement, shard, plane.address, plane.row_bytes)
