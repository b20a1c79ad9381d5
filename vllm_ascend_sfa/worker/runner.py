"""vLLM's V2 model runner, told about this plugin's caches."""

from typing import Any, TypeVar

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder
from vllm_ascend_sfa.paged.layer import CacheLayer
from vllm_ascend_sfa.paged.pcp import AscendSFAPCPManager

Layer = TypeVar("Layer", bound=CacheLayer)


class AscendSFAModelRunner(GPUModelRunner):
    @property
    def pcp_manager_cls(self) -> type[AscendSFAPCPManager]:
        return AscendSFAPCPManager

    def cache_layers(self, kind: type[Layer]) -> list[Layer]:
        layers = self.compilation_config.static_forward_context.values()
        return [layer for layer in layers if isinstance(layer, kind)]

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        # vLLM copies a block as one row of each of these, so every plane must be listed.
        self.kv_caches = [
            pages for layer in self.cache_layers(CacheLayer) for pages in layer.pages()
        ]
        for groups in self.attn_groups:
            for builder in (builder for group in groups for builder in group.metadata_builders):
                if isinstance(builder, AscendSFAIndexerMetadataBuilder):
                    builder.pcp_manager = self.pcp_manager
