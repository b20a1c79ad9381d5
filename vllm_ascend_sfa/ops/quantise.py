"""The arithmetic of the int8 caches."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import (
    C8_ROPE_OFFSET,
    C8_SCALE_OFFSET,
    LATENT_WIDTH,
    QUANT_TILE,
)

_INT8_LIMIT = 127


def hadamard(width: int) -> Tensor:
    """The orthogonal matrix that spreads outliers over an indexer vector before quantisation.

    Its entries are rounded to bf16, whatever the engine's dtype, as the row format requires.
    """
    signs = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while signs.shape[0] < width:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return (signs * width**-0.5).bfloat16()


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values and an fp32 scale, [..., 1], for each row of x. Ties go to even.

    A zero row has scale 0. A row with a NaN or an infinity is stored as zeros with a NaN scale,
    so that it reads back as NaN and the fault stays visible.
    """
    wide = x.float()
    largest = wide.abs().amax(-1, keepdim=True)
    # A scalar divisor may be turned into a product with its reciprocal, which rounds differently.
    scale = largest / torch.full_like(largest, _INT8_LIMIT)
    scale.nan_to_num_(nan=torch.nan, posinf=torch.nan)
    steps = (wide / scale).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
    return steps.round_().clamp_(-_INT8_LIMIT, _INT8_LIMIT).to(torch.int8), scale


def fp16_scale(scale: Tensor) -> Tensor:
    """The indexer's stored scale. It saturates, since an infinite one would score NaN."""
    return scale.clamp(max=torch.finfo(torch.float16).max).half()


def pack_main_rows(latent: Tensor, rope: Tensor) -> Tensor:
    """The [T, 656] rows for latent [T, 512] and 16-bit rope [T, 64]."""
    values, scales = quantise(latent.unflatten(1, (-1, QUANT_TILE)))
    fields = values.flatten(1), rope.contiguous(), scales.flatten(1)
    return torch.cat([field.view(torch.int8) for field in fields], 1)


def unpack_main_rows(rows: Tensor, rope_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The fp32 latent [n, 512] and the `rope_dtype` rope [n, 64] of packed rows."""
    scales = rows[:, C8_SCALE_OFFSET:].contiguous().view(torch.float32)
    rope = rows[:, C8_ROPE_OFFSET:C8_SCALE_OFFSET].contiguous().view(rope_dtype)
    latent = rows[:, :LATENT_WIDTH].float()
    latent.unflatten(1, (-1, QUANT_TILE)).mul_(scales.unsqueeze(-1))
    return latent, rope
