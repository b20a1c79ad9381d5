"""The dry NPU's memory is the host's, so values can be put there without a launch."""

import torch
from torch import Tensor

# Under --no-values, the most elements of a tensor that the dry NPU still computes.
SMALL = 1 << 16


def on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), cpu, storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=cpu)
    return view.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
