"""The arithmetic of the 8-bit caches."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    C8_ROPE_OFFSET,
    C8_SCALE_OFFSET,
    FP8,
    LATENT_WIDTH,
    QUANT_TILE,
    Planes,
    movable,
)

_LARGEST_VALUE = {torch.int8: 127, FP8: 448}


def is_c8(cache: Planes) -> bool:
    return cache[0].dtype.itemsize == 1


def hadamard(width: int) -> Tensor:
    """The orthogonal matrix that spreads outliers over an indexer vector before quantisation.

    Its entries are rounded to bf16, whatever the engine's dtype, as the row format requires.
    """
    signs = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while signs.shape[0] < width:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return (signs * width**-0.5).bfloat16()


def quantise(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """8-bit values and an fp32 scale, [..., 1], for each row of x. Ties go to even.

    A zero row has scale 0. A row with a NaN or an infinity is stored as zeros with a NaN scale,
    so that it reads back as NaN and the fault stays visible.
    """
    wide, limit = x.float(), _LARGEST_VALUE[dtype]
    largest = wide.abs().amax(-1, keepdim=True)
    # A scalar divisor may be turned into a product with its reciprocal, which rounds differently.
    scale = largest / torch.full_like(largest, limit)
    scale.nan_to_num_(nan=torch.nan, posinf=torch.nan)
    steps = (wide / scale).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
    steps.clamp_(-limit, limit)
    return (steps if dtype == FP8 else steps.round_()).to(dtype), scale


def indexer_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """As an indexer cache of `dtype` stores it. fp16 saturates, since infinity would score NaN."""
    return scale if dtype == FP8 else scale.clamp(max=torch.finfo(torch.float16).max).half()


def quantise_indexer_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scale = quantise(x, dtype)
    return values, indexer_scale(scale, dtype)


def head_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The indexer's head weights in the type that the vendor pairs with a cache of `dtype`."""
    return weights.bfloat16() if dtype == FP8 else weights.half()


def pack_main_rows(latent: Tensor, rope: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """The [T, 656] rows for latent [T, 512] and 16-bit rope [T, 64]."""
    values, scales = quantise(latent.unflatten(1, (-1, QUANT_TILE)), dtype)
    fields = values.flatten(1), rope.contiguous(), scales.flatten(1)
    return torch.cat([field.view(torch.int8) for field in fields], 1).view(dtype)


def unpack_main_rows(rows: Tensor, rope_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The fp32 latent [n, 512] and the `rope_dtype` rope [n, 64] of packed rows."""
    scales = movable(rows)[:, C8_SCALE_OFFSET:].contiguous().view(torch.float32)
    rope = movable(rows)[:, C8_ROPE_OFFSET:C8_SCALE_OFFSET].contiguous().view(rope_dtype)
    latent = rows[:, :LATENT_WIDTH].float()
    latent.unflatten(1, (-1, QUANT_TILE)).mul_(scales.unsqueeze(-1))
    return latent, rope
