"""Flush the row updates that the host has staged for a device tensor."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor


def apply_write(staged: StagedWriteTensor) -> None:
    total = staged._staged_write_len
    if not total:
        return
    # The host knows every destination, which leaves two uploads and one write for the device.
    ends = np.array(staged._staged_write_cu_lens, dtype=np.int64)
    lengths = np.diff(ends, prepend=0)
    rows = np.array(staged._staged_write_indices, dtype=np.int64)
    destinations = rows * staged.gpu.stride(0) + staged._staged_write_starts
    index = np.repeat(destinations - (ends - lengths), lengths) + np.arange(total)

    contents = staged.write_contents.copy_chunks_to_uva(staged._staged_chunks(), total)
    staged.gpu.view(-1).index_put_((async_tensor_h2d(index, device=staged.gpu.device),), contents)
    staged.clear_staged_writes()


def apply_fused_writes(
    writer: FusedStagedWriter,
    tensors: Sequence[StagedWriteTensor],
    output_ptrs: Tensor,
    output_strides: Tensor,
) -> None:
    for staged in tensors:
        apply_write(staged)
