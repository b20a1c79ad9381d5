"""One rank's part: vLLM's jobs, turned into blocks and host slots."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from vllm.v1.kv_offload.base import (
    BlockIDsLoadStoreSpec,
    CanonicalKVCacheRef,
    CanonicalKVCaches,
    CanonicalKVCacheTensor,
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from vllm_ascend_sfa.settings.offload import BUFFER_BYTES
from vllm_ascend_sfa.transfer.offload.copies import HostSlots, Job, Lane
from vllm_ascend_sfa.transfer.offload.strips import strips_of
from vllm_ascend_sfa.transfer.planes import CachePlane


class RankOffload(OffloadingWorker):
    """A block moves whole, whichever cache group it serves: groups are about equal in size."""

    def __init__(self, planes: Sequence[CachePlane], chunks: int, blocks_per_chunk: int) -> None:
        layers: dict[str, list[torch.Tensor]] = defaultdict(list)
        for plane in planes:
            layers[plane.layer].append(plane.pages)
        strips = strips_of(list(layers.values()), BUFFER_BYTES)
        host = [HostSlots(strip, chunks * blocks_per_chunk) for strip in strips]
        self._stores = Lane(host, BUFFER_BYTES, to_host=True)
        self._loads = Lane(host, BUFFER_BYTES, to_host=False)
        self._plane, self._blocks_per_chunk = planes[0], blocks_per_chunk
        self._jobs: dict[int, Job] = {}

    def shown_caches(self, groups: int) -> CanonicalKVCaches:
        """vLLM names blocks by their addresses, and those in one plane are enough."""
        pages, size = self._plane.pages, self._plane.page_bytes
        references = [[CanonicalKVCacheRef(0, size)] for _ in range(groups)]
        return CanonicalKVCaches([CanonicalKVCacheTensor(pages, size)], references)

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        self._jobs[job_id] = self._stores.start(*self._blocks_and_slots(device_ptrs, dst_spec))
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        self._jobs[job_id] = self._loads.start(*self._blocks_and_slots(device_ptrs, src_spec))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished = [(number, job) for number, job in self._jobs.items() if job.done.query()]
        for number, _ in finished:
            del self._jobs[number]
        now = time.perf_counter()
        return [
            TransferResult(number, True, job.size, now - job.started) for number, job in finished
        ]

    def wait(self, job_ids: set[int]) -> None:
        for number in job_ids & self._jobs.keys():
            self._jobs[number].done.synchronize()

    def shutdown(self) -> None:
        self.wait(set(self._jobs))

    def _blocks_and_slots(
        self, pointers: DevicePointers, host: LoadStoreSpec
    ) -> tuple[np.ndarray, np.ndarray]:
        offsets = pointers.ptrs - np.uint64(self._plane.address)
        blocks = offsets.astype(np.int64) // self._plane.page_bytes
        chunks, size = cast(BlockIDsLoadStoreSpec, host).block_ids, self._blocks_per_chunk
        slots, first_chunk = np.empty_like(blocks), 0
        for group in iter_pointer_groups(pointers, size):
            # A load starts inside a chunk where the device holds the blocks before.
            places = group.skip + np.arange(group.group_size)
            own = slice(group.dev_ptr_offset, group.dev_ptr_offset + group.group_size)
            slots[own] = chunks[first_chunk + places // size] * size + places % size
            first_chunk += group.n_chunks
        return blocks, slots
