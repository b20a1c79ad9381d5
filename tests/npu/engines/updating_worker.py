"""A worker whose indexer layers each add one launch that takes a value from the host.

No launch of the product needs a task update on an NPU, since the vendor's operators read their
lengths on the device.
"""

import torch

from vllm_ascend_sfa.graph.updates import launch_updatable
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.runner.worker import AscendSFAWorker


def _store_bound(zero, told, context_bounds):
    torch.add(zero, max(context_bounds), out=told)


class UpdatingWorker(AscendSFAWorker):
    def load_model(self, **options):
        super().load_model(**options)
        self._zero, self._told, self._actual = (
            torch.zeros(1, dtype=torch.int32, device=self.device) for _ in range(3)
        )
        for layer in self.model_runner.cache_layers(IndexerLayer):
            layer.register_forward_hook(self._add_launch)

    def _add_launch(self, layer, arguments, result):
        if step := layer.step_metadata():
            bounds = step.context_bounds
            launch_updatable(
                step.owner, _store_bound, self._zero, self._told, context_bounds=bounds
            )
            torch.amax(step.batch.key_lens, 0, keepdim=True, out=self._actual)

    def record_replays(self):
        self._replays = {}

        def record(name, variant):
            replay = variant.device_graph.replay

            def recorded(updates):
                replay(updates)
                entry = variant.context_bucket, self._told.item(), self._actual.item()
                self._replays.setdefault(name, []).append(entry)

            variant.device_graph.replay = recorded

        for name, graphs in self.model_runner.graphs().items():
            for variant in (variant for graph in graphs for variant in graph._variants):
                record(name, variant)

    def recorded_replays(self):
        """By graph: [its context bucket, the bound that the launch got, the device's context]."""
        return self._replays
