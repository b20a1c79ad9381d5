"""The query as one tensor, for the 8-bit attention and for the DCP gather."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH


def packed_query(latent: Tensor, rope: Tensor) -> Tensor:
    """Dense [T, N, 576]. No launch is needed where the two are the halves of such a tensor."""
    tokens, heads, _ = latent.shape
    width = LATENT_WIDTH + ROPE_WIDTH
    strides = heads * width, width, 1
    adjacent = rope.data_ptr() == latent.data_ptr() + LATENT_WIDTH * latent.element_size()
    if adjacent and latent.stride() == rope.stride() == strides:
        return latent.as_strided((tokens, heads, width), strides)
    return torch.cat([latent, rope], -1).contiguous()
