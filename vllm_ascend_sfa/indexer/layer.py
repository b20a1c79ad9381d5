"""One layer's indexer cache: store this step's keys, then pick each query's top-k."""

from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, Planes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.graph.updates import launch_within_context
from vllm_ascend_sfa.indexer.backend import AscendSFAIndexerBackend
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadata
from vllm_ascend_sfa.models import LayerSpec
from vllm_ascend_sfa.ops.indexer import SELECT_TOPK, SELECT_TOPK_C8
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog import PREPARE_INDEXER_QUERY, STORE_INDEXER_KEY
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.per_forward import shared_result
from vllm_ascend_sfa.stored_rows import gather_rows


class IndexerLayer(CacheLayer[AscendSFAIndexerMetadata]):
    backend = AscendSFAIndexerBackend
    row_width = INDEXER_WIDTH

    def __init__(self, name: str, layer: LayerSpec, config: VllmConfig, ops: Operators) -> None:
        layout = ReplicatedLayout(
            config.cache_config.block_size, config.parallel_config.decode_context_parallel_size
        )
        cache_format = layer.indexer_format
        super().__init__(name, cache_spec(cache_format, layout), config, layer.window)
        self._ops = ops
        self._selection = SELECT_TOPK_C8 if cache_format.quantised else SELECT_TOPK
        self._c8 = cache_format.dtype if cache_format.quantised else None
        self._interleaved = layer.model.indexer_rope_interleaved

    def own_queries(self, rows: torch.Tensor) -> torch.Tensor:
        """Those rows of a [T, ...] tensor for which this rank scores keys."""
        step = self.step_metadata()
        if step is None:
            return rows
        if step.share is not None:
            rows = rows.index_select(0, step.share.tokens)
        return rows if step.scored is None else rows[step.scored.tokens]

    def own_rope(self, rope: Rope) -> Rope:
        step = self.step_metadata()
        if step is None or (step.share is None and step.scored is None):
            return rope
        return shared_result("own rope", step, lambda: Rope(*map(self.own_queries, rope)))

    def store(self, rows: torch.Tensor, slots: torch.Tensor, cache: Planes) -> None:
        ones = torch.ones_like(rows[0], dtype=torch.float32)
        norm, rope = LayerNorm(ones, ones, 1.0), Rope.of_position_zero(rows)
        self._ops[STORE_INDEXER_KEY](rows, norm, rope, self._interleaved, slots, cache)

    def store_step(self, key: torch.Tensor, norm: LayerNorm, rope: Rope) -> None:
        """Norm, rotate and store this step's keys [T, 128]."""
        step = self.step_metadata()
        if step is not None:
            if len(step.slots) > len(key):
                key, rope = gather_rows(key, rope)
            store = self._ops[STORE_INDEXER_KEY]
            store(key, norm, rope, self._interleaved, step.slots, self.kv_cache)

    def forward(
        self, query: torch.Tensor, weights: torch.Tensor, rope: Rope, out: torch.Tensor
    ) -> None:
        """Fill out [T, K], given `own_queries` of query [.., N, 128] and the two after it."""
        prepare = self._ops[PREPARE_INDEXER_QUERY]
        prepared = prepare(query, weights, rope, self._interleaved, self._c8)
        step = self.step_metadata()
        if step is None:
            return
        if step.share is None:
            self._select(prepared, step, out)
            return

        padded = out.new_empty(step.share.width, out.shape[1])
        self._select(prepared, step, padded[: len(step.share.tokens)])
        rows = step.share.gathered_rows
        torch.index_select(get_tp_group().all_gather(padded, dim=0), 0, rows, out=out[: len(rows)])
        if len(rows) < len(out):  # the share of a PCP prefill holds no padding
            out[len(rows) :].fill_(-1)

    def _select(
        self,
        query: IndexerQuery,
        step: AscendSFAIndexerMetadata,
        out: torch.Tensor,
    ) -> None:
        settled, work = None, step.scored or step
        if step.scored is not None:
            out, settled = step.scored.fill_around(out)
        if not work.runs:
            return
        select = partial(self._ops[self._selection], window=self.window, settled=settled)
        arguments, bounds = (query, self.kv_cache, work.batch, out, work.runs), work.context_bounds
        if self._ops.chosen(self._selection).reads_host_bounds:
            launch_within_context(step.owner, select, *arguments, context_bounds=bounds)
        else:
            select(*arguments, context_bounds=bounds)
