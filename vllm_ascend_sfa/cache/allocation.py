"""Giving the layers their memory, in the form that it keeps for the engine's life."""

from functools import partial
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import init_kv_cache

from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.write_check import check_last_slot

# CANN shares device memory with other cards in whole pages of this size.
REGION_ALIGNMENT = 2 * 2**20


def allocate_caches(
    layers: dict[str, CacheLayer],
    placement: KVCacheConfig,
    device: torch.device,
    kernel_block_sizes: list[int],
    config: VllmConfig,
    **options: Any,
) -> dict[str, torch.Tensor]:
    """vLLM's `init_kv_cache`, but the result has the pages of each plane, by "layer:plane".

    vLLM copies a block as one row of each of these, and registers them with a KV connector. By
    then they are zeroed, bound to their layers, and known to take writes.
    """
    if config.kv_transfer_config is not None:
        options["allocate"] = partial(_aligned_zeros, device=device)
    pages = {}
    for name in init_kv_cache(layers, placement, device, kernel_block_sizes, config, **options):
        layer = layers[name]
        check_last_slot(layer, cast(torch.dtype, config.model_config.dtype))
        for plane, rows in zip(layer.spec.format.planes, layer.pages(), strict=True):
            pages[f"{name}:{plane.name}"] = rows
    return pages


def _aligned_zeros(size: int, device: torch.device) -> torch.Tensor:
    """They start on a boundary, and nothing else lies between their end and the next one."""
    whole_pages = size + -size % REGION_ALIGNMENT
    memory = torch.zeros(whole_pages + REGION_ALIGNMENT, dtype=torch.int8, device=device)
    return memory.narrow(0, -memory.data_ptr() % REGION_ALIGNMENT, size)
