"""One layer's indexer cache: store this step's keys, then pick each query's top-k."""

from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, Planes, half_dtype
from vllm_ascend_sfa.cache.layer import CacheLayer, rows_for_slots
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.graph.updates import launch_within_context
from vllm_ascend_sfa.indexer.backend import AscendSFAIndexerBackend
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadata
from vllm_ascend_sfa.models import LayerSpec
from vllm_ascend_sfa.ops.cache_write import write_indexer
from vllm_ascend_sfa.ops.indexer import SELECT_TOPK, SELECT_TOPK_C8
from vllm_ascend_sfa.ops.matmul import linear
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.quantise import hadamard


class IndexerLayer(CacheLayer):
    backend = AscendSFAIndexerBackend
    row_width = INDEXER_WIDTH
    rotation: torch.Tensor

    def __init__(self, name: str, layer: LayerSpec, config: VllmConfig, ops: Operators) -> None:
        layout = ReplicatedLayout(
            config.cache_config.block_size, config.parallel_config.decode_context_parallel_size
        )
        cache_format = layer.indexer_format
        super().__init__(name, cache_spec(cache_format, layout), config, layer.window)
        self._ops = ops
        self._selection = SELECT_TOPK_C8 if cache_format.quantised else SELECT_TOPK
        rotation = hadamard(INDEXER_WIDTH).to(torch.get_default_device(), config.model_config.dtype)
        self.register_buffer("rotation", rotation, persistent=False)

    def own_queries(self, rows: torch.Tensor) -> torch.Tensor:
        """Those rows of a [T, ...] tensor for which this rank selects."""
        step: AscendSFAIndexerMetadata | None = self.step_metadata()
        if step is None or step.share is None:
            return rows
        return rows.index_select(0, step.share.tokens)

    def store(self, rows: torch.Tensor, slots: torch.Tensor, cache: Planes) -> None:
        write_indexer(self._ops, rows, slots, cache)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Store key [T, 128], and fill out [T, K] from `own_queries` [.., N, 128] and weights."""
        if self.spec.format.quantised:
            query, key = self._rotated(query), self._rotated(key)
        step: AscendSFAIndexerMetadata | None = self.step_metadata()
        if step is None:
            return
        self.store(rows_for_slots(key, step.slots), step.slots, self.kv_cache)
        if step.share is None:
            self._select(query, weights, step, out)
            return

        padded = out.new_empty(step.share.width, out.shape[1])
        if step.runs:
            self._select(query, weights, step, padded[: query.shape[0]])
        rows = step.share.gathered_rows
        torch.index_select(get_tp_group().all_gather(padded, dim=0), 0, rows, out=out[: len(rows)])
        out[len(rows) :].fill_(-1)

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.rotation).to(half_dtype(x.dtype))

    def _select(
        self,
        query: torch.Tensor,
        weights: torch.Tensor,
        step: AscendSFAIndexerMetadata,
        out: torch.Tensor,
    ) -> None:
        select, bounds = (
            partial(self._ops[self._selection], window=self.window),
            step.context_bounds,
        )
        arguments = query, weights, self.kv_cache, step.batch, out, step.runs
        if self._ops.chosen(self._selection).reads_host_bounds:
            launch_within_context(step.owner, select, *arguments, context_bounds=bounds)
        else:
            select(*arguments, context_bounds=bounds)
