"""A strict stand-in for the part of torch_npu that device/ uses, on CPU tensors.

Streams are queues that run only at `synchronize`, side streams first, so that work which lacks a
wait does overtake. test_npu_names.py holds every name and signature here to the real wheel.
"""

import importlib
import sys
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

# vLLM and the plugin choose their platform once, and must do so before the stand-in appears.
from vllm.platforms import current_platform  # noqa: F401

from vllm_ascend_sfa import device as device_package
from vllm_ascend_sfa.device.host_reads import refuse_host_read
from vllm_ascend_sfa.device.kernel_mode import KernelMode

GIB = 1 << 30
VARIABLES = (
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "VLLM_ASCEND_SFA_DEVICE",
    "VLLM_DISTRIBUTED_USE_SPLIT_GROUP",
    "VLLM_WORKER_MULTIPROC_METHOD",
)


class RuleBroken(AssertionError):
    """What would hang a card or give wrong results on it."""


@dataclass
class Command:
    run: object = lambda: None
    ready: object = lambda: True


@dataclass
class TaskGroup:
    graph: object
    launch: object = None
    updates: int = 0


class Machine:
    """The state behind the API. Tests set its hardware and read its log."""

    def __init__(self):
        self.soc, self.count, self.total = "Ascend910B4", 8, 64 * GIB
        self.initialised, self.device, self.seed = False, None, None
        self.allocated = self.peak = self.cached = self.outside_torch = 0
        self.streams, self.log = [], []
        self.current = self.default = None
        self.capturing = self.open_group = None
        self.launches_in_group = []
        self.error_at_capture_end = None
        self.graphs_by_pool = {}

    def allocate(self, size):
        reused = min(size, self.cached)
        self.allocated, self.cached = self.allocated + size, self.cached - reused
        self.peak = max(self.peak, self.allocated)

    def release(self, size):
        self.allocated, self.cached = self.allocated - size, self.cached + size

    def launch(self, kernel):
        """Issue one kernel on the current stream."""
        if self.open_group is not None:
            self.launches_in_group.append(kernel)
        else:
            self.issue(self.current, Command(kernel))

    def issue(self, stream, command):
        if self.capturing is None:
            stream.queue.append(command)
        elif stream is self.capturing.stream:
            self.capturing.commands.append(command)
        else:
            raise RuleBroken("work went to a stream that is outside the capture")

    def close_group(self):
        group, launches = self.open_group, self.launches_in_group
        self.open_group, self.launches_in_group = None, []
        if len(launches) > 1:
            raise RuleBroken(f"a task is one launch, not {len(launches)}")
        return group, launches

    def run_streams(self):
        while waiting := [stream.queue for stream in reversed(self.streams) if stream.queue]:
            queue = next((queue for queue in waiting if queue[0].ready()), None)
            if queue is None:
                raise RuleBroken("deadlock: every stream waits")
            queue.popleft().run()


class _CapturedOperators(KernelMode):
    """Turns the torch operations inside a capture into launches."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def launch(self, operator, args, kwargs):
        refuse_host_read(operator, args, kwargs)
        result = operator(*args, **kwargs)

        @torch.inference_mode()
        def run_again():
            fresh = tree_leaves(operator(*args, **kwargs))
            for kept, new in zip(tree_leaves(result), fresh, strict=True):
                if isinstance(kept, torch.Tensor) and kept is not new:
                    kept.copy_(new)

        if not operator.is_view:
            self._machine.launch(run_again)
        return result


def build_api(machine):
    """What `torch_npu.npu` offers."""

    def start():
        if machine.device is None:
            raise RuleBroken("the runtime was started before a device was chosen")
        machine.initialised = True

    class Stream:
        def __init__(self, device=None):
            self.queue = deque()
            machine.streams.append(self)

        def wait_stream(self, stream):
            machine.log.append("wait for stream")
            reached = []
            machine.issue(stream, Command(partial(reached.append, True)))
            machine.issue(self, Command(ready=lambda: bool(reached)))

    class ExternalEvent:
        def __init__(self):
            self._recorded = False

        def wait(self, stream=None):
            machine.log.append("wait")
            machine.issue(stream, Command(ready=lambda: self._recorded))

        def reset(self, stream=None):
            machine.log.append("reset")
            machine.issue(stream, Command(partial(setattr, self, "_recorded", False)))

        def record(self, stream=None):
            def run():
                if self._recorded:
                    raise RuleBroken("an event was recorded twice with no reset between")
                self._recorded = True

            machine.log.append("record")
            machine.issue(stream, Command(run))

    class NPUGraph:
        def __init__(self):
            self.commands, self.stream, self.pool_used, self.finished = [], None, None, 0

        def replay(self):
            if self.stream is None:
                raise RuleBroken("a graph was replayed before its capture")
            machine.log.append("replay")
            machine.current.queue += [*self.commands, Command(self._finish)]

        def _finish(self):
            self.finished += 1

    @contextmanager
    def stream(stream):
        previous, machine.current = machine.current, stream
        try:
            yield
        finally:
            machine.current = previous

    @contextmanager
    def graph(npu_graph, pool=None, stream=None):
        synchronize()
        if stream is machine.default or npu_graph.stream is not None:
            raise RuleBroken("a graph is captured once, and not on the default stream")
        if pool in machine.graphs_by_pool and not machine.graphs_by_pool[pool]:
            raise RuleBroken("the pool was retired with its last graph")
        machine.graphs_by_pool.setdefault(pool, weakref.WeakSet()).add(npu_graph)
        npu_graph.stream, npu_graph.pool_used = stream, pool
        previous, machine.current, machine.capturing = machine.current, stream, npu_graph
        try:
            with _CapturedOperators(machine):
                yield
        finally:
            machine.capturing = None
            # As in the wheel, an error here leaves the capture stream current.
            if machine.error_at_capture_end:
                raise RuntimeError(machine.error_at_capture_end)
            machine.current = previous

    def graph_task_group_begin(stream):
        if machine.capturing is None or stream is not machine.current:
            raise RuleBroken("a task group belongs on the capturing stream")
        machine.log.append("begin group")
        machine.open_group = TaskGroup(machine.capturing)

    def graph_task_group_end(stream):
        machine.log.append("end group")
        group, (group.launch,) = machine.close_group()
        machine.issue(stream, Command(lambda: group.launch()))
        return group

    def graph_task_update_begin(stream, handle):
        if stream is not machine.current or machine.open_group is not None:
            raise RuleBroken("updates come one at a time, on the current stream")
        machine.log.append("begin update")
        machine.open_group = handle

    def graph_task_update_end(stream):
        machine.log.append("end update")
        group, launches = machine.close_group()

        def replace():
            if group.graph.finished < group.updates:
                raise RuleBroken("a task was updated before the previous replay ended")
            group.updates += 1
            group.launch = launches[0] if launches else group.launch

        machine.issue(stream, Command(replace))

    def synchronize():
        start()
        if machine.capturing is not None:
            raise RuleBroken("the host waited during a capture")
        machine.run_streams()

    def set_device(device):
        if not 0 <= device < machine.count:
            raise RuntimeError("invalid device id")
        machine.device = device

    def mem_get_info(device=None):
        start()
        if device != machine.device:
            raise RuleBroken("another rank's NPU was opened")
        used = machine.allocated + machine.cached + machine.outside_torch
        return machine.total - used, machine.total

    def get_device_properties(device_name=None):
        start()
        return SimpleNamespace(total_memory=machine.total)

    machine.current = machine.default = Stream()
    defined = (Stream, ExternalEvent, NPUGraph, stream, graph, synchronize, set_device)
    tasks = (graph_task_group_begin, graph_task_group_end)
    updates = (graph_task_update_begin, graph_task_update_end)
    memory = (mem_get_info, get_device_properties)
    return SimpleNamespace(
        **{each.__name__: each for each in (*defined, *tasks, *updates, *memory)},
        current_device=lambda: machine.device,
        current_stream=lambda device=None: machine.current,
        device_count=lambda: machine.count,
        empty_cache=lambda: setattr(machine, "cached", 0),
        get_device_name=lambda device_name=None: machine.soc,
        graph_pool_handle=lambda: object(),
        is_initialized=lambda: machine.initialised,
        manual_seed_all=lambda seed: setattr(machine, "seed", seed),
        max_memory_allocated=lambda: machine.peak,
        memory_allocated=lambda: machine.allocated,
        memory_reserved=lambda: machine.allocated + machine.cached,
        reset_peak_memory_stats=lambda: setattr(machine, "peak", machine.allocated),
        utils=SimpleNamespace(get_cann_version=lambda: "9.1.0"),
    )


def _address_of(tensor):
    with torch._C._DisableTorchDispatch():
        return tensor.detach()


@contextmanager
def machine_behind(torch_npu, monkeypatch):
    """The machine, with `api` as torch_npu.npu and `module` as the plugin's device/npu.py."""
    machine = Machine()
    torch_npu.npu = machine.api = build_api(machine)
    torch_npu._C = SimpleNamespace(_weak_ref_tensor=_address_of)
    for variable in VARIABLES:
        # Setting it first makes monkeypatch also undo what the code under test sets.
        monkeypatch.setenv(variable, "")
        monkeypatch.delenv(variable)
    machine.module = importlib.import_module("vllm_ascend_sfa.device.npu")
    # torch learns the name "npu" for good or not at all, so tensors live on "cpu:N".
    machine.module.NpuDevice.type = "cpu"
    try:
        yield machine
    finally:
        for name in ("npu", "npu_graph"):
            del sys.modules[f"{device_package.__name__}.{name}"]
            delattr(device_package, name)
