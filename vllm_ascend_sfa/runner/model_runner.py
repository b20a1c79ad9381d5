"""vLLM's V2 model runner, told about this plugin's caches."""

from typing import Any, TypeVar

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.write_check import check_last_slot
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder
from vllm_ascend_sfa.runner.pcp import AscendSFAPCPManager
from vllm_ascend_sfa.runner.pipeline import relay_topk
from vllm_ascend_sfa.runner.speculator import AscendSFASpeculator

Layer = TypeVar("Layer", bound=CacheLayer)


class AscendSFAModelRunner(GPUModelRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.speculator is not None:  # type: ignore[has-type]
            self.speculator = AscendSFASpeculator(self.vllm_config, self.device)
        if self.pcp_manager is not None:
            self.pcp_manager.decode_len = 1 + self.vllm_config.num_speculative_tokens

    @property
    def pcp_manager_cls(self) -> type[AscendSFAPCPManager]:
        return AscendSFAPCPManager

    def cache_layers(self, kind: type[Layer]) -> list[Layer]:
        layers = self.compilation_config.static_forward_context.values()
        return [layer for layer in layers if isinstance(layer, kind)]

    def graphs(self) -> dict[str, list[FullGraph]]:
        managers = {"target": self.cudagraph_manager}
        if self.speculator is not None:
            managers["first_draft_step"] = self.speculator.prefill_cudagraph_manager
            managers["later_draft_steps"] = self.speculator.decode_cudagraph_manager
        return {name: list(manager.graphs.values()) for name, manager in managers.items()}

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        relay_topk(self.model, self.intermediate_tensors)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        layers = self.cache_layers(CacheLayer)
        for layer in layers:
            check_last_slot(layer, self.model_config.dtype)
        # vLLM copies a block as one row of each of these, so every plane must be listed.
        self.kv_caches = [pages for layer in layers for pages in layer.pages()]
        for groups in self.attn_groups:
            for builder in (builder for group in groups for builder in group.metadata_builders):
                if isinstance(builder, AscendSFAIndexerMetadataBuilder):
                    builder.pcp_manager = self.pcp_manager
