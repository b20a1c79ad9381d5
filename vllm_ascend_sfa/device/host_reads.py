"""Refusing, on the CPU, the reads of tensor data that an NPU cannot do while it captures."""

from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MASKS = (torch.bool, torch.uint8)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_CONVERSIONS = ("tolist", "numpy", "cpu", "__array__")


class HostReadError(RuntimeError):
    def __init__(self, operation: object) -> None:
        super().__init__(f"{operation} reads tensor data on the host, which a graph cannot hold")


def refuse_host_read(kernel: Any, args: Any, kwargs: Any) -> None:
    """Raise if the kernel returns a Python value or a shape that depends on tensor data."""
    if kernel._opname in _INDEXING:
        reads = any(index is not None and index.dtype in _MASKS for index in args[1])
    else:
        returns_data, sized_by_data = _data_dependence(kernel)
        reads = returns_data or (sized_by_data and kwargs.get("output_size") is None)
    if reads:
        raise HostReadError(kernel)


@cache
def _data_dependence(kernel: Any) -> tuple[bool, bool]:
    tags = kernel.tags
    return torch.Tag.data_dependent_output in tags, torch.Tag.dynamic_output_shape in tags


def read_host_tensor(tensor: torch.Tensor) -> list[Any]:
    """The values of a tensor that is in host memory beside an NPU too, which a capture may read."""
    with torch._C.DisableTorchFunction():
        return tensor.tolist()


class RefuseConversions(TorchFunctionMode):
    """Catches the reads that launch no kernel when the tensor is already in host memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CONVERSIONS:
            raise HostReadError(f"Tensor.{name}")
        return func(*args, **(kwargs or {}))
