"""Measurements that only a worker can take, for `collective_rpc`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.layers.mla import SparseMLA
from vllm_ascend_sfa.transfer.planes import cache_planes


class BenchmarkProbes:
    def _clock(self) -> float:
        """On a CPU, this thread's own time, which leaves out waiting for a core or a peer."""
        if self.device.type == "cpu":
            return time.thread_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    def time_indexers(self) -> None:
        """From the indexer's projections to the picks of all tokens."""
        self._seconds = 0.0
        torch.set_num_threads(1)

        def timed(pick: Callable[..., None]) -> Callable[..., None]:
            def run(*args: Any) -> None:
                start = self._clock()
                pick(*args)
                self._seconds += self._clock() - start

            return run

        for module in self.model_runner.model.modules():
            if isinstance(module, SparseMLA):
                module._pick = timed(module._pick)

    def watch_peak_memory(self) -> None:
        """From now on, `peak_memory` is the most that any step allocates."""
        self._peak, runner = 0, self.model_runner

        def watched(*args: Any, **kwargs: Any) -> Any:
            results, step = [], partial(type(runner).execute_model, runner, *args, **kwargs)
            peak = current_device().peak_memory(lambda: results.append(step()))
            self._peak = max(self._peak, peak)
            return results[0]

        runner.execute_model = watched

    def peak_memory(self) -> int:
        return self._peak

    def plane_widths(self) -> dict[str, int]:
        planes = cache_planes(self.vllm_config, self.model_runner.kv_cache_config)
        return {plane.name: plane.row_bytes for plane in planes}

    def indexer_seconds(self) -> float:
        return self._seconds
