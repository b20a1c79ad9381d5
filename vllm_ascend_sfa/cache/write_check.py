"""A check, at start-up, that writes reach the far end of a cache.

All layers are views of one allocation of many gigabytes. The vendor's scatter has been reported to
miss its address in such views, which no probe on small tensors would show.
"""

import torch

from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.errors import ConfigurationError


def check_last_slot(layer: CacheLayer, dtype: torch.dtype) -> None:
    """One row must leave the same bytes in the layer's last slot as in a cache of one page."""
    device, spec = layer.kv_cache[0].device, layer.spec
    row = torch.linspace(1, 2, layer.row_width, device=device).to(dtype).unsqueeze(0)

    def write_and_read(cache: Planes) -> torch.Tensor:
        last = cache[0].shape[:2].numel() - 1
        layer.store(row, torch.full((1,), last, dtype=torch.int32, device=device), cache)
        stored = [plane[-1, -1].view(torch.int8) for plane in cache]
        result = torch.cat(stored).cpu()
        for part in stored:
            part.zero_()
        return result

    page = torch.zeros(spec.page_size_bytes, dtype=torch.uint8, device=device)
    if not torch.equal(write_and_read(layer.kv_cache), write_and_read(spec.planes(page))):
        raise ConfigurationError(
            layer.layer_name,
            "a write to the last slot of this cache did not arrive",
            'Set "portable_operators" in --additional-config to ["write_rows", "write_main_c8", '
            '"write_indexer_c8"], or lower --kv-cache-memory-bytes',
        )
