"""Flush the row updates that the host has staged for a device tensor."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor

# A longer write is copied straight to its place, which takes no index and no memory on the device.
_LONGEST_INDEXED_WRITE = 1024

_host_copies: WeakKeyDictionary[StagedWriteTensor, np.ndarray] = WeakKeyDictionary()


def host_copy(table: StagedWriteTensor) -> np.ndarray:
    """Follows the staged writes to an int32 table of zeros, such as a new block table."""
    return _host_copies.setdefault(table, np.zeros(table.gpu.shape, np.int32))


def apply_write(staged: StagedWriteTensor) -> None:
    if not staged._staged_write_len:
        return
    target = staged.gpu.view(-1)
    contents = np.concatenate(staged._staged_chunks(), dtype=staged._typecode, casting="unsafe")
    ends = np.array(staged._staged_write_cu_lens, dtype=np.int64)
    lengths = np.diff(ends, prepend=0)
    rows = np.array(staged._staged_write_indices, dtype=np.int64)
    destinations = rows * staged.gpu.stride(0) + staged._staged_write_starts
    staged.clear_staged_writes()

    writes = np.stack((ends, lengths, destinations), axis=1)
    if (on_host := _host_copies.get(staged)) is not None:
        for end, length, first in writes.tolist():
            on_host.reshape(-1)[first : first + length] = contents[end - length : end]

    # Up to two writes take no more uploads that way than an indexed one does, and no launch.
    is_direct = (lengths > _LONGEST_INDEXED_WRITE) | (len(lengths) <= 2)
    for end, length, first in writes[is_direct].tolist():
        async_tensor_h2d(contents[end - length : end], out=target[first : first + length])
    if is_direct.all():
        return

    # The host knows every destination, which leaves two uploads and one write for the device.
    contents = contents[np.repeat(~is_direct, lengths)]
    lengths, destinations = lengths[~is_direct], destinations[~is_direct]
    index = np.repeat(destinations - (lengths.cumsum() - lengths), lengths)
    index += np.arange(len(index))
    target.index_put_(
        (async_tensor_h2d(index, device=target.device),),
        async_tensor_h2d(contents, device=target.device),
    )


def apply_fused_writes(
    writer: FusedStagedWriter,
    tensors: Sequence[StagedWriteTensor],
    output_ptrs: Tensor,
    output_strides: Tensor,
) -> None:
    for staged in tensors:
        apply_write(staged)
