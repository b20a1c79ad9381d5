"""A graph for the CPU, so that CPU ranks pad, capture and replay as cards do.

Capture records kernels with their addresses and scalars. Replay runs them again and none of the
Python around them. Temporaries live in a pool that all graphs share, and tasks' in another.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch._ops import OpOverload

from vllm_ascend_sfa.device.base import DeviceGraph, HostArguments
from vllm_ascend_sfa.device.cpu.launch import Launch, launch_into
from vllm_ascend_sfa.device.kernel_mode import KernelMode, leaves_of, replace_leaves, storages_of

_aten = torch.ops.aten
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

BufferPool = dict[int, list[torch.UntypedStorage]]
"""Buffers by size."""


@dataclass(eq=False)
class _Memory:
    """A storage that the captured code used."""

    size: int
    original: weakref.ref[torch.UntypedStorage]
    storage: torch.UntypedStorage | None  # None until a temporary gets its place
    last_step: int = 0


@dataclass
class _View:
    """A tensor as it was at capture. Unlike the tensor, it does not keep a temporary alive."""

    memory: _Memory
    dtype: torch.dtype
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]]

    def tensor(self) -> torch.Tensor:
        assert self.memory.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.memory.storage, *self.geometry)


@dataclass
class _Step:
    kernel: Any  # an operator of torch's, or a task's function
    args: Sequence[object]
    kwargs: dict[str, object]
    results: Sequence[_View] = ()
    task: int | None = None


class _Recorder(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.inside_task = False
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]
        self._memories = weakref.WeakKeyDictionary()

    def launch(self, kernel: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if kernel is _aten.lift_fresh.default:
            # `torch.tensor` fills its result without a kernel. Replay must fill it again.
            kernel = _aten.clone.default
        result = kernel(*args, **kwargs)
        if self.inside_task or kernel.is_view:
            return result
        created = set(storages_of(result)) - set(storages_of((args, kwargs)))
        for storage in created:
            self._memories[storage] = _Memory(storage.nbytes(), weakref.ref(storage), None)
        has_effect = created or kernel._schema.is_mutable or kernel.namespace == "c10d"
        if has_effect and kernel._opname not in _ALLOCATIONS:
            results = leaves_of(torch.Tensor, result) if created else ()
            self.steps.append(_Step(kernel, *self.freeze((args, kwargs, results))))
        return result

    def freeze(self, tree: object) -> Any:
        return replace_leaves(torch.Tensor, self._view, tree)

    def _view(self, tensor: torch.Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = _Memory(storage.nbytes(), weakref.ref(storage), storage)
        memory = self._memories[storage]
        memory.last_step = len(self.steps)
        geometry = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return _View(memory, tensor.dtype, geometry)


class CpuGraph(DeviceGraph):
    updates_chains = True

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._recorder = _Recorder()
        self._host_arguments: list[HostArguments] = []
        self._launches: list[Launch] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        with self._recorder:
            yield
        steps = self._recorder.steps
        _place_temporaries(steps, self._pool)
        self._launches = [self._bind(step) for step in steps]
        steps.clear()

    def add_task(
        self, launch: Callable[..., None], arguments: Sequence[object], host: HostArguments
    ) -> None:
        recorder = self._recorder
        frozen = recorder.freeze(tuple(arguments))
        recorder.steps.append(_Step(launch, frozen, {}, task=len(self._host_arguments)))
        self._host_arguments.append(host)
        recorder.inside_task = True
        launch(*arguments, **host)
        recorder.inside_task = False

    @torch.inference_mode()
    def replay(self, updates: Sequence[HostArguments]) -> None:
        if len(updates) != len(self._host_arguments):
            raise ValueError(f"{len(self._host_arguments)} tasks got {len(updates)} updates")
        self._host_arguments[:] = updates
        for launch in self._launches:
            launch()

    def _bind(self, step: _Step) -> Launch:
        args, kwargs, results = replace_leaves(
            _View, _View.tensor, (step.args, step.kwargs, step.results)
        )
        if (index := step.task) is not None:
            task, host_arguments = _Task(partial(step.kernel, *args)), self._host_arguments
            return lambda: task.run(host_arguments[index])
        if step.kernel.namespace == "c10d":
            return lambda: _wait_for(step.kernel(*args, **kwargs))
        return launch_into(results, step.kernel, args, kwargs)


class _Task:
    """Runs its Python for new host arguments, and is recorded once they repeat."""

    # Apart from the graphs' own, whose temporaries are alive while a task runs.
    _pool: ClassVar[BufferPool] = {}

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch
        self._host: HostArguments | None = None
        self._recording: CpuGraph | None = None

    def run(self, host: HostArguments) -> None:
        if host != self._host:
            self._host, self._recording = deepcopy(host), None
            self._launch(**host)
        elif self._recording is None:
            recording = CpuGraph(self._pool)
            with recording.capture():
                self._launch(**host)
            self._recording = recording
        else:
            self._recording.replay([])


def _wait_for(returned: Any) -> None:
    torch.distributed.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned).wait()


def _place_temporaries(steps: Sequence[_Step], pool: BufferPool) -> None:
    """Lend each temporary a buffer from its first step to its last."""
    free = defaultdict(list, {size: list(buffers) for size, buffers in pool.items()})
    due: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for index, step in enumerate(steps):
        for view in leaves_of(_View, (step.args, step.kwargs, step.results)):
            if view.memory.storage is not None:
                continue
            memory = view.memory
            # A result that the caller still holds is an output, and keeps its address.
            memory.storage = memory.original()
            if memory.storage is None:
                size = 1 << max(memory.size - 1, 0).bit_length()
                if not free[size]:
                    free[size].append(torch.UntypedStorage(size))
                    pool.setdefault(size, []).append(free[size][0])
                memory.storage = free[size].pop()
                due[memory.last_step].append(memory.storage)
        for buffer in due.pop(index, ()):
            free[buffer.nbytes()].append(buffer)
