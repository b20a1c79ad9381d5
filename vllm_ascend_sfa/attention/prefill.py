"""A step with prefills: which caches are gathered under DCP, and which queries attend densely."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.attention.dcp_prefill import GatherGroup, gather_cache, plan_gathers
from vllm_ascend_sfa.attention.dense_queries import DensePart, DenseQueries
from vllm_ascend_sfa.cache.batch import PagedBatch, Queries
from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.cache.short_queries import Pieces, count_short, upload
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.attention import PART_QUERY, SPARSE_ATTENTION, SPARSE_ATTENTION_C8
from vllm_ascend_sfa.ops.attention.query import is_packed, packed_query
from vllm_ascend_sfa.ops.dense import COPY_BLOCKS, DENSE_ATTENTION, repays
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.quantise import is_c8
from vllm_ascend_sfa.settings.layers import keys_always_picked


class Stretch(NamedTuple):
    """Consecutive tokens that read one cache. In `sparse`, those of `dense` have no keys."""

    tokens: slice
    sparse: PagedBatch | None
    dense: list[DensePart]


class CacheUse(NamedTuple):
    blocks: Tensor | None  # to gather from all DCP ranks, or None for the rank's own cache
    stretches: list[Stretch]


class PrefillPlan(NamedTuple):
    layout: ShardedLayout
    uses: list[CacheUse]
    live_tokens: int  # the others are padding


class PrefillPlanner:
    """Works on the host alone, where the lengths of prefills are exact."""

    block_table: np.ndarray
    """A row for each of the runner's requests."""

    def __init__(self, config: VllmConfig, layout: ShardedLayout) -> None:
        self._config, self._layout = config, layout
        self._heads = model_spec(config).heads // config.parallel_config.tensor_parallel_size
        self._most_keys = keys_always_picked(config) if repays(operators_for(config)) else 0

    def plan(
        self,
        common: CommonAttentionMetadata,
        first_prefill: int,
        queries: Queries,
        num_tokens: int,
        heads: int | None = None,
    ) -> PrefillPlan | None:
        """For `queries`, which fill the first of `num_tokens` tokens and may be any of the step's.

        The gathers follow from `common` alone. Under DCP the plan leaves out the decodes, which are
        the rows before `first_prefill`. None means that the sparse operator serves all as they are.
        """
        assert common.req_idx is not None
        heads, live = heads or self._heads, int(queries.lens.sum())
        if self._layout.dcp_size == 1:
            dense = self._dense(queries, first_prefill)
            if not dense.counts.any():
                return None
            pieces, batch = Pieces.cut(queries.lens, dense.counts), queries.batch
            table = self.block_table[common.req_idx[queries.rows]]
            sparse = pieces.of(batch) if pieces.has_keys.any() else None
            whole = Stretch(
                slice(0, num_tokens), sparse, dense.parts(table, heads, batch[0].device)
            )
            return PrefillPlan(self._layout, [CacheUse(None, [whole])], live)

        requests, counts = common.req_idx[first_prefill:], self._blocks_per_rank(common)
        lists = zip(requests.tolist(), counts[first_prefill:].tolist(), strict=True)
        blocks = [self.block_table[request, :count] for request, count in lists]
        uses = [
            self._gathered(group, first_prefill, queries, num_tokens, heads)
            for group in plan_gathers(self._layout, blocks, self._config.model_config.max_model_len)
        ]
        return PrefillPlan(self._layout, uses, live)

    def _dense(self, queries: Queries, first_prefill: int) -> DenseQueries:
        short = count_short(queries, self._most_keys) * (queries.rows >= first_prefill)
        block_size = self._layout.block_size
        return DenseQueries(queries.lens, queries.contexts, short, self._most_keys, block_size)

    def _gathered(
        self, group: GatherGroup, first_prefill: int, queries: Queries, num_tokens: int, heads: int
    ) -> CacheUse:
        device, rows = queries.batch.key_lens.device, queries.rows - first_prefill
        # The first and last stretches take in the decodes and the padding. Usually one then covers
        # the step, and its result needs no copy.
        bounds = np.concatenate(([0], queries.lens.cumsum()[:-1], [num_tokens])).tolist()
        is_member = np.isin(rows, group.rows)
        if (num_decodes := int((rows < 0).sum())) < len(rows):
            is_member[:num_decodes] = is_member[num_decodes]
        edges = np.flatnonzero(np.diff(is_member, prepend=False, append=False))
        stretches = []
        for start, stop in edges.reshape(-1, 2).tolist():
            own = Queries(queries.batch, *(each[start:stop] for each in queries[1:]))
            table = group.table[np.searchsorted(group.rows, rows[start:stop])]
            dense = self._dense(own, first_prefill)
            pieces = Pieces.cut(own.lens, np.where(rows[start:stop] < 0, own.lens, dense.counts))
            sparse = None
            if pieces.has_keys.any():
                key_lens = own.contexts[pieces.rows] * pieces.has_keys
                on_host = pieces.lens.cumsum(), key_lens, table[pieces.rows]
                sparse = PagedBatch(*(upload(each, device) for each in on_host))
            tokens = slice(bounds[start], bounds[stop])
            stretches.append(Stretch(tokens, sparse, dense.parts(table, heads, device)))
        return CacheUse(upload(group.blocks, device), stretches)

    def _blocks_per_rank(self, common: CommonAttentionMetadata) -> np.ndarray:
        """How many blocks each row's whole request has. All ranks of the DCP group agree."""
        lengths, page_size = common.seq_lens_cpu_upper_bound, self._layout.gathered.rows_per_page
        if self._config.parallel_config.prefill_context_parallel_size > 1:
            # A row is a chunk there, but this is the largest shard of its whole request.
            lengths, page_size = common.dcp_local_seq_lens_cpu_upper_bound, self._layout.block_size
        assert lengths is not None
        return (-(-lengths.numpy() // page_size)).clip(min=1)


def _from_dcp_ranks(own: Tensor, dim: int) -> Tensor:
    return get_dcp_group().all_gather(own, dim)


def attend_by_plan(
    ops: Operators,
    plan: PrefillPlan,
    latent: Tensor,
    rope: Tensor,
    cache: Planes,
    picks: Tensor,
    scale: float,
    all_gather: Callable[..., Tensor] = _from_dcp_ranks,
) -> Tensor:
    """As `SPARSE_ATTENTION`, with zeros for padding. Under DCP the decodes' rows are left open."""

    def attend(stretch: Stretch, rows: Planes) -> Tensor:
        query = latent[stretch.tokens], rope[stretch.tokens]
        if stretch.sparse is None:
            out = latent.new_empty(query[0].shape)
        else:
            sparse = ops[SPARSE_ATTENTION_C8 if is_c8(rows) else SPARSE_ATTENTION]
            out = sparse(*query, rows, picks[stretch.tokens], stretch.sparse, scale)
        for tokens, blocks, runs in stretch.dense:
            own = query[0][tokens], query[1][tokens]
            if is_packed(*own):
                own = ops[PART_QUERY](packed_query(*own).unsqueeze(0))
            keys = ops[COPY_BLOCKS](rows, blocks, out.dtype)
            ops[DENSE_ATTENTION](*own, keys, runs, scale, out[tokens])
        return out

    spans = [stretch.tokens for use in plan.uses for stretch in use.stretches]
    out = None if spans == [slice(0, len(latent))] else latent.new_empty(latent.shape)
    for blocks, stretches in plan.uses:
        rows = cache  # which frees the last gather: the workspace holds only one
        if blocks is not None:
            rows = gather_cache(plan.layout, cache, blocks, all_gather)
        for stretch in stretches:
            if out is None:
                out = attend(stretch, rows)
            else:
                out[stretch.tokens] = attend(stretch, rows)
    assert out is not None
    if plan.live_tokens < len(out):
        out[plan.live_tokens :].zero_()
    return out
