"""Joining the partial attention results of DCP ranks."""

import torch
from torch import Tensor


def merge_partials(outputs: Tensor, lse: Tensor) -> Tensor:
    """Weigh outputs [D, ..., W] by the softmax over ranks of their log-sum-exp [D, ...].

    A rank without picks has output zero and minus infinity. If no rank has any, the result is zero.
    """
    weights = lse.clamp(min=torch.finfo(lse.dtype).min).softmax(0)
    return (outputs * weights.unsqueeze(-1)).sum(0)
