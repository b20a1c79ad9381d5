"""Giving the layers their memory, in the form that it keeps for the engine's life."""

from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import init_kv_cache

from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.write_check import check_last_slot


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
    pages = {}
    for name in init_kv_cache(layers, placement, device, kernel_block_sizes, config, **options):
        layer = layers[name]
        check_last_slot(layer, cast(torch.dtype, config.model_config.dtype))
        for plane, rows in zip(layer.spec.format.planes, layer.pages(), strict=True):
            pages[f"{name}:{plane.name}"] = rows
    return pages
