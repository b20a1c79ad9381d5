"""Grouping and placing the caches, so that layers with a window can give their blocks back.

vLLM lays the layers of different groups over the same memory, since a block serves one group at a
time. That is safe for caches cut into planes only if overlaid layers have the same format.
"""

from collections import Counter, defaultdict

from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheSpec,
    KVCacheTensor,
    ManagerConfig,
)

_Caches = dict[str, KVCacheLayerConfig]

# Each group has a block table and metadata to build in every step.
_MOST_GROUPS_PER_WINDOW = 4


class CachePlanner(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: _Caches
    ) -> list[KVCacheGroup]:
        """One group for each window, or several where it has several times the layers of another.

        Every block is as large as the largest group's, so groups should be about equal.
        """
        by_window: dict[ManagerConfig, dict[int, _Caches]] = defaultdict(lambda: defaultdict(dict))
        for name, layer in layer_configs.items():
            by_window[layer.manager_config][extract_layer_index(name)][name] = layer
        fewest = min(map(len, by_window.values()))
        groups = []
        for layers in (list(each.values()) for each in by_window.values()):
            count = min(round(len(layers) / fewest), _MOST_GROUPS_PER_WINDOW)
            for members in (layers[first::count] for first in range(count)):
                caches = {name: cache for member in members for name, cache in member.items()}
                groups.append(KVCacheGroup.from_layers(caches))
        return groups

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        """Give each format a region of its own, with room for the group that has most of it."""
        places: Counter[KVCacheSpec] = Counter()
        for group in kv_cache_groups:
            places |= Counter(group.kv_cache_specs.values())
        size = num_blocks * sum(spec.page_size_bytes * count for spec, count in places.items())

        tensors, offset = [], 0
        for spec, count in places.items():
            page, layer_bytes = spec.page_size_bytes, spec.page_size_bytes * num_blocks
            for group in kv_cache_groups:
                if names := [name for name, own in group.kv_cache_specs.items() if own == spec]:
                    tensors.append(KVCacheTensor(size, names, layer_bytes, page, offset))
            offset += count * layer_bytes
        return KVCacheConfig(
            num_blocks=num_blocks,
            kv_cache_tensors=tensors,
            kv_cache_groups=kv_cache_groups,
            prefix_cache_retention_interval=vllm_config.cache_config.prefix_cache_retention_interval,
        )
