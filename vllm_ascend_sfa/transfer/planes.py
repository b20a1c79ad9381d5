"""The planes of one rank's caches, which are what every connector moves.

vLLM's own connectors take a block for one run of bytes in each layer. Here it is one run in each
plane (`cache/spec.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_sfa.cache.allocation import REGION_ALIGNMENT
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.layouts import CacheLayout


@dataclass(frozen=True)
class CachePlane:
    name: str  # "layer:plane", as in `register_kv_caches`, and the same in every engine
    layer: str
    group: int  # the cache group whose block table addresses it
    layout: CacheLayout
    pages: torch.Tensor  # int8 and contiguous: [scheduler blocks, bytes]

    @property
    def address(self) -> int:
        return self.pages.data_ptr()

    @property
    def page_bytes(self) -> int:
        return self.pages.shape[1]

    @property
    def row_bytes(self) -> int:
        return self.page_bytes // self.layout.rows_per_page


def cache_planes(config: VllmConfig, caches: KVCacheConfig) -> list[CachePlane]:
    """This rank's, the draft's included, by group and layer. They exist from `register_kv_caches`.

    Planes of different groups may lie over the same memory, as a block serves one group at a time.
    """
    layers: dict[str, CacheLayer] = config.compilation_config.static_forward_context
    return [
        CachePlane(f"{name}:{plane.name}", name, index, layer.spec.layout, pages.view(torch.int8))
        for index, group in enumerate(caches.kv_cache_groups)
        for name, layer in ((name, layers[name]) for name in group.layer_names)
        for plane, pages in zip(layer.spec.format.planes, layer.pages(), strict=True)
    ]


def memory_region(planes: Sequence[CachePlane]) -> tuple[int, int]:
    """The address and size of the one aligned region that holds them all, for registration."""
    first = min(plane.address for plane in planes)
    end = max(plane.address + plane.pages.nbytes for plane in planes)
    first -= first % REGION_ALIGNMENT
    return first, end - first + -end % REGION_ALIGNMENT
