"""Counting what host code asks of a device. The counts are exact, and the same on an NPU."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_ascend_sfa.device.host_reads import HostReadError, refuse_host_read
from vllm_ascend_sfa.device.kernel_mode import KernelMode, storages_of

_NO_LAUNCH = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty")
_READS = ("tolist", "numpy", "cpu", "__array__")


class Work(KernelMode):
    """A CPU has one memory, so the caller names the tensors that would be on the host."""

    def __init__(self, on_host: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.allocations = 0
        self.syncs: list[str] = []
        self._host = set(storages_of(list(on_host)))

    def is_host(self, inputs: set[torch.UntypedStorage]) -> bool:
        return bool(inputs) and inputs <= self._host

    def note_results(self, results: set[torch.UntypedStorage], on_host: bool) -> None:
        if on_host:
            self._host |= results

    def launch(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        inputs, results = set(storages_of((args, kwargs))), set(storages_of(result))
        on_host = self.is_host(inputs)
        # Some kernels, such as an exchange, return no tensor and fill their first argument.
        fills_first = not results and (kernel._schema.is_mutable or kernel.namespace == "c10d")
        self.note_results(set(storages_of(args[0])) if fills_first else results, on_host)
        if on_host or kernel.is_view:
            return result
        self.allocations += len(results - inputs)
        if kernel._opname not in _NO_LAUNCH:
            self.launches[kernel._opname] += 1
        try:
            refuse_host_read(kernel, args, kwargs)
        except HostReadError:
            self.syncs.append(kernel._opname)
        return result

    @contextmanager
    def counting(self) -> Iterator["Work"]:
        with _Reads(self), self:
            yield self


class _Reads(TorchFunctionMode):
    """The reads that launch no kernel on a CPU."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        to_host = name == "to" and any(
            isinstance(each, str) and each == "cpu" for each in (*args, *kwargs.values())
        )
        if (name in _READS or to_host) and not self._work.is_host({args[0].untyped_storage()}):
            if kwargs.get("non_blocking"):
                # The host waits for this copy at an event.
                return torch.from_numpy(args[0].numpy().copy())
            self._work.syncs.append(name)
        return func(*args, **kwargs)
