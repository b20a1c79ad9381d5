"""Small int32 tensors that are made once, and so cost a step no launch. Nobody writes to them."""

from functools import cache

import torch


@cache
def counting(size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(size, dtype=torch.int32, device=device)


@cache
def scalar(value: int, device: torch.device) -> torch.Tensor:
    """torch would wrap and convert a Python number at every call."""
    return torch.full((), value, dtype=torch.int32, device=device)
