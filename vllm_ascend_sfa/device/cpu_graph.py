"""A graph for the CPU that keeps a device graph's rules, so the same mistakes fail on both.

Capture records kernels with their addresses and scalars. Replay runs them again and none of the
Python around them. Temporaries live in a pool that all graphs share.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from vllm_ascend_sfa.device.base import DeviceGraph, HostArguments
from vllm_ascend_sfa.device.host_reads import RefuseConversions, refuse_host_read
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
    geometry: tuple[Any, ...]

    def tensor(self) -> torch.Tensor:
        assert self.memory.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.memory.storage, *self.geometry)


@dataclass
class _Step:
    kernel: Any
    args: Any
    kwargs: Any
    results: Sequence[Any] = ()
    task: int | None = None


class _Recorder(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.inside_task = False
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]
        self._memories = weakref.WeakKeyDictionary()

    def launch(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        refuse_host_read(kernel, args, kwargs)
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

    def freeze(self, tree: Any) -> Any:
        return replace_leaves(torch.Tensor, self._view, tree)

    def _view(self, tensor: torch.Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = _Memory(storage.nbytes(), weakref.ref(storage), storage)
        memory = self._memories[storage]
        memory.last_step = len(self.steps)
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _View(memory, tensor.dtype, geometry)


class CpuGraph(DeviceGraph):
    updates_chains = True

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._recorder = _Recorder()
        self._host_arguments: list[HostArguments] = []
        self._launches: list[Callable[[], object]] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        with RefuseConversions(), self._recorder:
            yield
        steps = self._recorder.steps
        _place_temporaries(steps, self._pool)
        self._launches = [self._bind(step) for step in steps]
        steps.clear()

    def add_task(
        self, launch: Callable[..., None], arguments: Sequence[Any], host: HostArguments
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

    def _bind(self, step: _Step) -> Callable[[], object]:
        args, kwargs, results = replace_leaves(
            _View, _View.tensor, (step.args, step.kwargs, step.results)
        )
        launch = partial(step.kernel, *args, **kwargs)
        if (task := step.task) is not None:
            host_arguments = self._host_arguments
            return lambda: launch(**host_arguments[task])
        if step.kernel.namespace == "c10d":
            return lambda: _wait_for(launch())
        if not results:
            return launch
        if step.kernel in (_aten._to_copy.default, _aten.clone.default):
            return partial(results[0].copy_, args[0])
        if in_place := _writing_overload(step.kernel):
            overload, names = in_place
            return partial(overload, *args, **kwargs, **dict(zip(names, results, strict=True)))
        return lambda: torch._foreach_copy_(results, leaves_of(torch.Tensor, launch()))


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


@cache
def _writing_overload(kernel: Any) -> tuple[Any, list[str]] | None:
    """The overload that writes into given tensors, and their names. It saves a copy."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments if not arg.is_out]

    packet = kernel.overloadpacket
    for name in packet.overloads():
        overload = getattr(packet, name)
        outputs = [arg.name for arg in overload._schema.arguments if arg.is_out]
        if kernel.namespace == "aten" and outputs and inputs(overload) == inputs(kernel):
            return overload, outputs
    return None
