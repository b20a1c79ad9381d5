"""One layer's indexer cache: store this step's keys, then pick each query's top-k."""

import torch
from vllm.config import VllmConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, half_dtype
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout
from vllm_ascend_sfa.graph.updates import launch_within_context
from vllm_ascend_sfa.indexer.backend import AscendSFAIndexerBackend
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadata
from vllm_ascend_sfa.ops.contract import Operators
from vllm_ascend_sfa.ops.matmul import linear
from vllm_ascend_sfa.ops.quantise import hadamard
from vllm_ascend_sfa.options.formats import indexer_cache_format
from vllm_ascend_sfa.paged.layer import CacheLayer, cache_spec, rows_for_slots


class IndexerLayer(CacheLayer):
    backend = AscendSFAIndexerBackend

    def __init__(self, name: str, config: VllmConfig, ops: Operators) -> None:
        layout = ReplicatedLayout(
            config.cache_config.block_size, config.parallel_config.decode_context_parallel_size
        )
        super().__init__(name, cache_spec(indexer_cache_format(config), layout), config)
        self._ops = ops
        rotation = hadamard(INDEXER_WIDTH).to(torch.get_default_device(), config.model_config.dtype)
        self.register_buffer("rotation", rotation, persistent=False)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Fill out [T, K] for query [T, N, 128], key [T, 128] and head weights [T, N]."""
        if self.spec.format.quantised:
            query, key = (linear(x, self.rotation).to(half_dtype(x.dtype)) for x in (query, key))
        step: AscendSFAIndexerMetadata | None = self.step_metadata()
        if step is None:
            return
        self._ops.write_indexer(rows_for_slots(key, step.slots), step.slots, self.kv_cache)

        select, bounds = self._ops.select_topk, step.context_bounds
        arguments = query, weights, self.kv_cache, step.batch, out, step.runs
        if self._ops.selection_reads_context_bounds(self.kv_cache):
            launch_within_context(step.owner, select, *arguments, context_bounds=bounds)
        else:
            select(*arguments, context_bounds=bounds)
