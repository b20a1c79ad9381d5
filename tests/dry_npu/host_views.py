"""An operation's arguments as the CPU sees them."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

CPU = torch.device("cpu")
GARBAGE = 0x7FC1  # as in cann/memory.cpp
# A rank whose step has raised never joins the others. gloo would wait half an hour for it.
_LONGEST_WAIT = timedelta(minutes=2)


def on_npu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_npu


def span_bytes(tensor: Tensor) -> int:
    """From its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def host_view(value):
    """A CPU tensor at the same address. Like a captured launch, it keeps no memory alive."""
    if isinstance(value, Tensor):
        if not value.is_npu:
            return value
        view = torch.empty(0, dtype=value.dtype, device=CPU)
        return view.set_(_storage_of(value), 0, value.shape, value.stride())
    if isinstance(value, (list, tuple)):
        return [host_view(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator) and value.device != CPU:
        return torch.Generator().manual_seed((value.initial_seed() + value.get_offset()) % 2**63)
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
        return gloo_twin(dist.ProcessGroup.unbox(value)).boxed()
    return value


def garbage_filler(tensor: Tensor):
    """What makes a block that the allocator hands out again look like new device memory."""
    storage = _storage_of(tensor)
    words = torch.empty(0, dtype=torch.int16, device=CPU)
    return functools.partial(words.set_(storage, 0, [storage.nbytes() // 2]).fill_, GARBAGE)


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), CPU, span_bytes(tensor))


@functools.cache
def gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    store = dist.PrefixStore("twin", group.get_group_store())
    twin = dist.ProcessGroup(store, group.rank(), group.size())
    kind = dist.ProcessGroup.BackendType.GLOO
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), _LONGEST_WAIT)
    twin._register_backend(CPU, kind, gloo)
    twin._set_default_backend(kind)
    return twin
