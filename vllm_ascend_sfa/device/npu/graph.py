"""An NPUGraph whose marked launches take fresh host arguments at every replay.

Such a launch is captured behind a wait on an external event. A replay stalls at that wait until a
second stream has replaced the launch and recorded the event.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch_npu
from torch.utils._pytree import tree_map_only

from vllm_ascend_sfa.device.base import DeviceGraph, HostArguments
from vllm_ascend_sfa.errors import ConfigurationError

_NO_STREAMS = (
    "the NPU has no streams left for another graph",
    "List fewer sizes in --cudagraph-capture-sizes, set HCCL_OP_EXPANSION_MODE=AIV, under which "
    "a collective takes fewer streams, or pass --enforce-eager",
)
# What the runtime's message contains, in lower case: the cause and the remedy.
_CAPTURE_FAILURES = {
    "alloc sq cq fail": (
        "the NPU's driver has no queues left for another graph",
        "Upgrade it to HDK 25.5.1 or later, or pass --enforce-eager",
    ),
    "207008": _NO_STREAMS,
    "stream resources are insufficient": _NO_STREAMS,
}


class GraphResources:
    """What all graphs of a process share."""

    def __init__(self) -> None:
        self.pool = torch_npu.npu.graph_pool_handle()
        # The allocator retires a pool with its last graph, so one graph is held for good.
        self.pool_keeper: torch_npu.npu.NPUGraph | None = None
        # It reuses a block only on that block's stream, so one pool needs one capture stream.
        self.capture_stream = torch_npu.npu.Stream()
        self.update_stream = torch_npu.npu.Stream()


class _Task(NamedTuple):
    launch: Callable[..., None]
    handle: object
    updated: torch_npu.npu.ExternalEvent


class NpuGraph(DeviceGraph):
    updates_chains = False

    def __init__(self, resources: GraphResources) -> None:
        self._resources = resources
        self._graph = torch_npu.npu.NPUGraph()
        self._tasks: list[_Task] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        shared = self._resources
        with (
            _explain_capture_failures(),
            # torch_npu's context leaves its stream current if the capture fails to begin or end.
            torch_npu.npu.stream(shared.capture_stream),
            torch_npu.npu.graph(self._graph, pool=shared.pool, stream=shared.capture_stream),
        ):
            # A graph takes the pool even if its launches fail, as those of a probe may.
            if shared.pool_keeper is None:
                shared.pool_keeper = self._graph
            yield

    def add_task(
        self, launch: Callable[..., None], arguments: Sequence[object], host: HostArguments
    ) -> None:
        stream = torch_npu.npu.current_stream()
        updated = torch_npu.npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        launch(*arguments, **host)
        handle = torch_npu.npu.graph_task_group_end(stream)
        # Only the addresses are kept, so that the pool can lend a temporary's memory again.
        addresses = tree_map_only(torch.Tensor, torch_npu._C._weak_ref_tensor, tuple(arguments))
        self._tasks.append(_Task(partial(launch, *addresses), handle, updated))

    def replay(self, updates: Sequence[HostArguments]) -> None:
        if len(updates) != len(self._tasks):
            raise ValueError(f"{len(self._tasks)} tasks got {len(updates)} updates")
        if not self._tasks:
            self._graph.replay()
            return
        stream = self._resources.update_stream
        # The last replay must be over before its tasks change. Waiting after this one is queued
        # would wait for it too, while it waits for the updates.
        stream.wait_stream(torch_npu.npu.current_stream())
        self._graph.replay()
        with torch_npu.npu.stream(stream):
            self._update_tasks(updates, stream)

    def _update_tasks(self, updates: Sequence[HostArguments], stream: torch_npu.npu.Stream) -> None:
        released = 0
        try:
            for task, host in zip(self._tasks, updates, strict=True):
                torch_npu.npu.graph_task_update_begin(stream, task.handle)
                try:
                    task.launch(**host)
                finally:
                    torch_npu.npu.graph_task_update_end(stream)
                task.updated.record(stream)
                released += 1
        finally:
            # After an error the queued replay would wait for ever, and the worker's shutdown too.
            for task in self._tasks[released:]:
                task.updated.record(stream)


@contextmanager
def _explain_capture_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # A failed launch also fails the end of the capture, whose error then hides the first.
        message = f"{error} {error.__context__}".lower()
        for sign, (cause, remedy) in _CAPTURE_FAILURES.items():
            if sign in message:
                raise ConfigurationError("Graph capture", cause, remedy) from error
        raise
