"""The product of each head with its own matrix."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.matmul import bmm

_HEADS_FIRST = [1, 0, 2]
_LONGEST_ROW = 65535


def in_one_launch(x: Tensor, weight: Tensor) -> Tensor:
    if not x.numel():
        return x.new_empty(*x.shape[:2], weight.shape[2])
    # A step that is split by token has all the heads, so this limit is not one of the model.
    if x.shape[1] * x.shape[2] > _LONGEST_ROW:
        return head_by_head(x, weight)
    return torch.ops.npu.npu_transpose_batchmatmul(
        x, weight, perm_x1=_HEADS_FIRST, perm_x2=[0, 1, 2], perm_y=_HEADS_FIRST
    )


def head_by_head(x: Tensor, weight: Tensor) -> Tensor:
    return bmm(x.transpose(0, 1), weight).transpose(0, 1)
