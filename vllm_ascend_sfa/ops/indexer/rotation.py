"""The rope of the indexer's heads, which turns only the first half of each, and their Hadamard."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, ROPE_WIDTH, half_dtype
from vllm_ascend_sfa.ops.matmul import linear
from vllm_ascend_sfa.ops.norm_rope import ROPE, vendor
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.per_step import once
from vllm_ascend_sfa.ops.quantise import hadamard

_LARGEST_BATCH = 999  # of npu_rotary_mul


def composed(
    ops: Operators, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, spread: bool
) -> Tensor:
    return _in_place(ops[ROPE], x, cos, sin, interleaved, spread)


def as_whole_heads(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, spread: bool) -> Tensor:
    """Turn the second half too, by an angle of zero. No half is then copied out and back.

    The operator for neighbours also reorders that half, which only the Hadamard can undo for free.
    """
    if not x.numel() or not (spread if interleaved else len(x) <= _LARGEST_BATCH):
        return _in_place(vendor.rope, x, cos, sin, interleaved, spread)

    def pad_tables() -> list[Tensor]:
        padded = F.pad(cos, (0, ROPE_WIDTH), value=1.0), F.pad(sin, (0, ROPE_WIDTH))
        return [table.view(-1, 1, 2, ROPE_WIDTH) for table in padded]

    rotate = torch.ops.npu.npu_interleave_rope if interleaved else torch.ops.npu.npu_rotary_mul
    halves = x.contiguous().unflatten(2, (2, ROPE_WIDTH))
    x = rotate(halves, *once("tables for whole heads", cos, pad_tables)).flatten(2)
    return _spread(x, reordered=interleaved) if spread else x


def _in_place(
    rope: Callable[[Tensor, Tensor, Tensor, bool], Tensor],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    spread: bool,
) -> Tensor:
    x[..., :ROPE_WIDTH] = rope(x[..., :ROPE_WIDTH], cos, sin, interleaved)
    return _spread(x, reordered=False) if spread else x


def _spread(x: Tensor, reordered: bool) -> Tensor:
    return linear(x, _hadamards(x.dtype, x.device)[reordered]).to(half_dtype(x.dtype))


@cache
def _hadamards(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a head in order, and for one whose second half has its even elements first.

    The memory profile makes them, before any capture.
    """
    plain = hadamard(INDEXER_WIDTH)
    first, second = plain.split(ROPE_WIDTH, 1)
    reordered = torch.cat([first, second[:, 0::2], second[:, 1::2]], 1)
    return plain.to(device, dtype), reordered.to(device, dtype)
