"""Reading FP8 blocks on a device that has no fp8 type."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import FP8
from vllm_ascend_sfa.checkpoint.schemes import FP8_BLOCK


def widen(weight: Tensor, block_scales: Tensor, device: torch.device) -> Tensor:
    """The fp32 matrix. Its bytes are looked up on `device`, which is far faster than a host."""
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float().to(device)
    codes = weight.view(torch.uint8).to(device).int()
    values = table.index_select(0, codes.view(-1)).view(weight.shape)
    rows, columns = (torch.arange(size, device=device) // FP8_BLOCK for size in weight.shape)
    scales = block_scales.to(device, torch.float32)
    return values.mul_(scales.index_select(1, columns).index_select(0, rows))
