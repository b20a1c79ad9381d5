"""A rank's offload over made-up planes, driven as vLLM drives it."""

import torch
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from vllm_ascend_sfa.transfer.offload.rank import RankOffload
from vllm_ascend_sfa.transfer.planes import CachePlane

# The bytes of a page in each plane of a layer, for blocks of 16 positions.
BF16_MAIN, INT8_MAIN, INT8_INDEXER = (16384, 2048), (10496,), (2048, 32)


class Rank:
    def __init__(self, layers, blocks, chunks, blocks_per_chunk=1, device="cpu"):
        size = blocks * sum(map(sum, layers))
        generator = torch.Generator().manual_seed(0)
        self.memory = torch.randint(-128, 128, (size,), dtype=torch.int8, generator=generator)
        self.memory = self.memory.to(device)
        pages = [(str(layer), page) for layer, each in enumerate(layers) for page in each]
        parts = self.memory.split([blocks * page for _, page in pages])
        self.planes = [
            CachePlane("", layer, 0, None, part.view(blocks, -1))
            for (layer, _), part in zip(pages, parts, strict=True)
        ]
        self.offload = RankOffload(self.planes, chunks, blocks_per_chunk)

    def blocks(self):
        """[blocks, bytes] on the host."""
        return torch.cat([plane.pages.cpu() for plane in self.planes], 1)

    def store(self, job, groups, chunks, starts=None):
        self.offload.submit_store(job, self._pointers(groups, starts), CPULoadStoreSpec(chunks))

    def load(self, job, groups, chunks, starts=None):
        self.offload.submit_load(job, CPULoadStoreSpec(chunks), self._pointers(groups, starts))

    def _pointers(self, groups, starts):
        blocks = [block for group in groups for block in group]
        spec = GPULoadStoreSpec(blocks, list(map(len, groups)), starts or [0] * len(groups))
        return resolve_device_pointers(spec, self.offload.shown_caches(len(groups)))
