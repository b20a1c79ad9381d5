"""Memory accounting for CPU ranks, where torch's allocator keeps no statistics."""

import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch._ops import OpOverload

from vllm_ascend_sfa.device.kernel_mode import KernelMode, storages_of

_LARGEST_BUDGET = 8 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def shared_budget() -> int:
    """What all ranks of a host share: a quarter of its memory, since it is not ours alone."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(min(limits) // 4, _LARGEST_BUDGET)


def tensor_bytes(model: torch.nn.Module) -> int:
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    return sum(storage.nbytes() for storage in set(storages_of(tensors)))


class PeakMemory(KernelMode):
    """Counts the bytes of the tensors that are created in its scope and alive together."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live = 0

    def launch(self, kernel: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        result = kernel(*args, **kwargs)
        for storage in set(storages_of(result)) - set(storages_of((args, kwargs))):
            self._live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _release(self, size: int) -> None:
        self._live -= size
