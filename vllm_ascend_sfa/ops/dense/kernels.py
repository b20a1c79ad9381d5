"""Expanding int8 blocks with the kernel of a DCP decode, as a lone rank that picks every row."""

from functools import cache

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.ops.dcp.kernels import cores_per_token
from vllm_ascend_sfa.ops.dense.runs import PAGE

_ROWS_PER_LAUNCH = 2**16  # with blocks of 16, half of the longest table that the kernel takes


def copy_blocks(cache: Planes, blocks: Tensor, dtype: torch.dtype) -> Planes:
    block_size, packed = cache[0].shape[1], cache[0].flatten(0, 1)
    keys, key_ropes = (
        packed.new_empty(len(blocks), block_size, width, dtype=dtype)
        for width in (LATENT_WIDTH, ROPE_WIDTH)
    )
    positions, one_request = _constants(packed.device)
    step = _ROWS_PER_LAUNCH // block_size // 8 * 8  # so that every slice of `blocks` is aligned
    for start in range(0, len(blocks), step):
        own = slice(start, start + step)
        count = len(blocks[own])
        picks = positions[: count * block_size].view(count, block_size)
        torch.ops.ascend_sfa.gather_picks(
            *(keys[own], key_ropes[own], torch.empty_like(picks), picks.new_empty(count)),
            *(picks, one_request, blocks[None, own], packed, None, None),
            *(block_size, 1, 1, 0, cores_per_token(count, 1)),
        )
    return keys.view(-1, PAGE, LATENT_WIDTH), key_ropes.view(-1, PAGE, ROPE_WIDTH)


@cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    positions = torch.arange(_ROWS_PER_LAUNCH, dtype=torch.int32, device=device)
    return positions, positions.new_full((1,), _ROWS_PER_LAUNCH)
