"""The graph of one batch shape."""

from collections.abc import Callable

from vllm_ascend_sfa.device.base import DeviceGraph
from vllm_ascend_sfa.graph.updates import CapturedGraph, update_full_graph_params

# Graphs are scarce on an NPU, so buckets are wide: each is four times the one before.
_BUCKET_RATIO = 4
_SMALLEST_BUCKET = 1024


class FullGraph:
    """Captures `forward` once, or once for each context bucket if it froze a context bound."""

    def __init__(
        self,
        new_graph: Callable[[], DeviceGraph],
        forward: Callable[[], None],
        max_context: int,
        buckets: bool = True,
    ) -> None:
        self.replays = 0
        self._variants: list[CapturedGraph] = []
        bucket = max_context
        while True:
            graph = CapturedGraph(new_graph(), bucket)
            with graph.capture():
                forward()
            self._variants.insert(0, graph)
            bucket //= _BUCKET_RATIO
            if not (buckets and graph.bucket_owners) or bucket < _SMALLEST_BUCKET:
                break

    def replay(self) -> None:
        device_graph, updates = update_full_graph_params(self._variants)
        device_graph.replay(updates)
        self.replays += 1
