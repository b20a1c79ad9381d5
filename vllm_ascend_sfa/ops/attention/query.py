"""The query as one tensor, for the 8-bit attention and for the DCP gather."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH


def is_packed(latent: Tensor, rope: Tensor) -> bool:
    """Whether the two are the halves of a dense [T, N, 576]."""
    width = LATENT_WIDTH + ROPE_WIDTH
    adjacent = rope.data_ptr() == latent.data_ptr() + LATENT_WIDTH * latent.element_size()
    return adjacent and latent.stride() == rope.stride() == (latent.shape[1] * width, width, 1)


def packed_query(latent: Tensor, rope: Tensor) -> Tensor:
    """Dense [T, N, 576]. No launch is needed where the two are the halves of such a tensor."""
    if is_packed(latent, rope):
        return latent.as_strided((*latent.shape[:2], LATENT_WIDTH + ROPE_WIDTH), latent.stride())
    return torch.cat([latent, rope], -1).contiguous()


def part_query(packed: Tensor) -> tuple[Tensor, Tensor]:
    latent, rope = packed.transpose(0, 1).split([LATENT_WIDTH, ROPE_WIDTH], -1)
    return latent.contiguous().flatten(1, 2), rope.contiguous().flatten(1, 2)


def part_query_in_one_launch(packed: Tensor) -> tuple[Tensor, Tensor]:
    holders, tokens, heads, _ = packed.shape
    latent, rope = (packed.new_empty(tokens, holders, heads, n) for n in (LATENT_WIDTH, ROPE_WIDTH))
    torch.ops.ascend_sfa.part_query(packed, latent, rope)
    return latent.flatten(1, 2), rope.flatten(1, 2)
