"""More methods for the workers of a prefill or a decode."""

import ctypes
from unittest.mock import patch

import torch

from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.transfer.pair.link import Link


class HandoverProbes(WorkerProbes):
    @torch.inference_mode()
    def zero_caches(self):
        for layer in self.model_runner.cache_layers(CacheLayer):
            for pages in layer.pages():
                pages.zero_()

    def longest_query(self):
        """[The most tokens that a step has run for one request since the last call]."""
        runner = self.model_runner
        if not hasattr(self, "_queries"):
            execute = runner.execute_model

            def counted(step, *args, dummy_run=False, **kwargs):
                if not dummy_run:
                    self._queries += step.num_scheduled_tokens.values()
                return execute(step, *args, dummy_run=dummy_run, **kwargs)

            self._queries, runner.execute_model = [], counted
        queries, self._queries = self._queries, []
        return [max(queries, default=0)]

    def cache_groups(self):
        return [len(self.model_runner.kv_cache_config.kv_cache_groups)]

    def watch_reads(self):
        """On an NPU: note what Mooncake is set up with, and the device of each reading thread."""
        self._reads, read = [], Link.read

        def watched(link, batch):
            device = ctypes.c_int(-1)
            ctypes.CDLL("libascendcl.so").aclrtGetDevice(ctypes.byref(device))
            self._reads.append((link, device.value))
            read(link, batch)

        patch.object(Link, "read", watched).start()

    def watched_reads(self):
        link, layers = self._reads[0][0], self.model_runner.cache_layers(CacheLayer)
        first = min(layer.kv_cache[0].data_ptr() for layer in layers)
        return {
            "protocol": link._protocol,
            "devices": sorted({device for _, device in self._reads}),
            "misaligned_bytes": sum(each % 2**21 for each in (first, *link._region)),
        }
