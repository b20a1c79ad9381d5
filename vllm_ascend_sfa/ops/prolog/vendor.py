"""The vendor's norm, rope and write of a row into 16-bit planes."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.cache_write.vendor import slots_inside
from vllm_ascend_sfa.ops.prolog.arguments import Rope


def store_latent(
    rows: Tensor, weight: Tensor, epsilon: float, rope: Rope, slots: Tensor, cache: Planes
) -> None:
    if not slots.numel():
        return
    latents, ropes = (plane.unsqueeze(2) for plane in cache)
    capacity = latents.shape[0] * latents.shape[1]
    tensors = rows.contiguous(), *rope, slots_inside(slots, capacity, torch.int64)
    # It takes no more rows than the cache has, which a step may exceed if it skips most of them.
    for part, cos, sin, index in zip(*(each.split(capacity) for each in tensors), strict=True):
        torch.ops.npu.npu_kv_rmsnorm_rope_cache(
            part[None, None],
            weight,
            cos[None, None],
            sin[None, None],
            index,
            ropes,
            latents,
            epsilon=epsilon,
            cache_mode="PA",
        )
