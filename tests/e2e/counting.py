"""Counting, on CPU ranks, the launches of a step and the times that it would wait for a device."""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

from vllm_ascend_sfa.device.kernel_mode import KernelMode, storages_of

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_CONVERSIONS = ("tolist", "numpy", "cpu", "__array__")


class Work(KernelMode):
    """A CPU has one memory, so what derives from `on_device` stands for the device's."""

    def __init__(self, on_device):
        super().__init__()
        self.launches, self.syncs = Counter(), []
        self.on_device = weakref.WeakSet(storages_of(on_device))

    def launch(self, kernel, args, kwargs):
        result = kernel(*args, **kwargs)
        if self.on_device.isdisjoint(storages_of((args, kwargs))):
            return result
        results = storages_of(result)
        # Some kernels, such as an exchange, return no tensor and fill their first argument.
        fills_first = not results and (kernel._schema.is_mutable or kernel.namespace == "c10d")
        self.on_device.update(storages_of(args[0]) if fills_first else results)
        if not kernel.is_view:
            self.launches[kernel._opname] += 1
        if _reads_data(kernel, args, kwargs):
            self.syncs.append(kernel._opname)
        return result

    @contextmanager
    def counting(self):
        with _Conversions(self), self:
            yield


def _reads_data(kernel, args, kwargs):
    """Whether it returns a Python value, or a shape that depends on a tensor's values."""
    if kernel._opname in _INDEXING:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    sized_by_data = torch.Tag.dynamic_output_shape in kernel.tags and not kwargs.get("output_size")
    return sized_by_data or torch.Tag.data_dependent_output in kernel.tags


class _Conversions(TorchFunctionMode):
    """The reads that launch no kernel on a CPU."""

    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        to_host = name == "to" and any(
            isinstance(each, str) and each == "cpu" for each in (*args, *kwargs.values())
        )
        if (name in _CONVERSIONS or to_host) and args[0].untyped_storage() in self._work.on_device:
            if kwargs.get("non_blocking"):
                # The host waits for this copy at an event.
                return torch.from_numpy(args[0].numpy().copy())
            self._work.syncs.append(name)
        return func(*args, **kwargs)
