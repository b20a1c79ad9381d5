"""A paged cache that knows its own format and layout."""

from typing import ClassVar, Generic, TypeVar, cast

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_ascend_sfa.cache.backend import SparseBackend
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.cache.spec import SparseCacheSpec, frees_past_blocks

Step = TypeVar("Step")


class CacheLayer(nn.Module, AttentionLayerBase, Generic[Step]):
    """`Step` is the metadata that its backend builds for each step."""

    backend: ClassVar[type[SparseBackend]]
    row_width: ClassVar[int]

    def __init__(
        self, name: str, spec: SparseCacheSpec, config: VllmConfig, window: int | None
    ) -> None:
        super().__init__()
        self.layer_name = name
        self.spec = spec
        self.window = window
        # vLLM's annotations are narrower than its use: its own Mamba layers bind several tensors.
        self.impl = self.backend.get_impl_cls()()  # type: ignore[assignment]
        self.kv_cache: Planes = ()  # type: ignore[assignment]
        # vLLM looks here for the layers that need a cache.
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[SparseBackend]:
        return self.backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        if self.window is not None and frees_past_blocks(vllm_config):
            return SlidingWindowManager.layer_config(self.spec, sliding_window=self.window)
        return FullAttentionManager.layer_config(self.spec)

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        self.kv_cache = self.spec.planes(kv_cache)

    def store(self, rows: torch.Tensor, slots: torch.Tensor, cache: Planes) -> None:
        """Write rows [T, row_width] into planes of this layer's format."""
        raise NotImplementedError

    def pages(self) -> list[torch.Tensor]:
        return self.spec.pages(self.kv_cache)

    def step_metadata(self) -> Step | None:
        """This step's metadata, or None in the memory profile, which runs before caches exist."""
        by_layer = cast(dict[str, Step] | None, get_forward_context().attn_metadata)
        return by_layer[self.layer_name] if by_layer else None
