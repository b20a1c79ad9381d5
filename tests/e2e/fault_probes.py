"""Workers that can be made to fail, or to move their blocks about."""

import gc
import os

import torch
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.runner.worker import AscendSFAWorker

DISK_FAULT = "the disk of rank 1 went away"


class WorkerWithBadDisk(AscendSFAWorker):
    def load_model(self, **options):
        if self.rank == 1:
            raise OSError(DISK_FAULT)
        super().load_model(**options)


class FaultProbes(WorkerProbes):
    def process_id(self):
        return os.getpid()

    def layers_that_collections_visit(self):
        tracked = set(map(id, gc.get_objects()))
        return [name for name, layer in self.get_model().named_modules() if id(layer) in tracked]

    def zeroes_new_blocks(self):
        return self.model_runner.kv_cache_config.needs_kv_cache_zeroing

    def blocks_without_nan(self):
        """By the indexer's scales in the first layer. Block 0 is vLLM's, and takes no request."""
        _, scales = self._layers("indexer")[0].kv_cache
        by_block = scales.view(self.model_runner.kv_cache_config.num_blocks, -1)
        return [block for block, row in enumerate(by_block) if block and not row.isnan().any()]

    @torch.inference_mode()
    def move_blocks_out_and_back(self):
        """Copy each written block to an unwritten one, spoil it, and copy it back as vLLM would.

        Returns whether each plane is as it was.
        """
        runner = self.model_runner
        count = runner.kv_cache_config.num_blocks
        layers = runner.cache_layers(CacheLayer)
        # Cut from the planes here, so that nothing depends on the list that vLLM was given.
        planes = [p.view(torch.uint8).view(count, -1) for each in layers for p in each.kv_cache]
        is_written = torch.stack([(plane != 0xFF).any(1) for plane in planes]).any(0).tolist()
        written = [block for block in range(1, count) if is_written[block]]
        spare = [block for block in range(count) if not is_written[block]][: len(written)]
        moves = list(zip(written, spare, strict=True))

        tensors = runner.kv_caches
        copy_kv_cache_blocks_inplace(tensors, count, [KVCacheBlockCopy(*move) for move in moves])
        before = [plane[written] for plane in planes]
        for plane in planes:
            plane[written] = 0xFF
        back = [KVCacheBlockCopy(to, source) for source, to in moves]
        copy_kv_cache_blocks_inplace(tensors, count, back)
        return [torch.equal(plane[written], old) for plane, old in zip(planes, before, strict=True)]
