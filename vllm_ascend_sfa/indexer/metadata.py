"""The indexer's view of a step: the replicated block table and slots.

vLLM's table and slots address the DCP-sharded main cache. The indexer's are derived here from that
table and the positions, with no collective and nothing from the attention's metadata.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.cache.backend import SparseMetadataBuilder
from vllm_ascend_sfa.cache.batch import PagedBatch, Queries, QueryRun, first_rows
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout
from vllm_ascend_sfa.cache.padding import fill_padding_rows, with_padding_requests
from vllm_ascend_sfa.cache.spec import SparseCacheSpec
from vllm_ascend_sfa.device.base import HostArguments
from vllm_ascend_sfa.graph.updates import UpdateSource
from vllm_ascend_sfa.indexer.query_share import QueryShare, ShareBuffers, deal
from vllm_ascend_sfa.indexer.scored_queries import ScoredQueries, plan_scores
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.step_inputs import FIND_SLOTS
from vllm_ascend_sfa.settings.layers import keys_always_picked
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.token_share import TokenDealer

# A run is scored against its longest context, which costs longer requests more than sharing saves.
_LONGEST_SHARING_QUERY = 32


class SplitBatch(NamedTuple):
    """A batch before PCP dealt it to the ranks, and what an all-gather of their tokens returns."""

    rows: Tensor  # for each request, a row of this rank's block table
    query_starts: Tensor
    positions: Tensor
    order: Tensor  # for each gathered token, its place in the batch
    stored: Tensor  # false for the gathered tokens that are padding or second copies


class BatchSplitter(Protocol):
    def last_split(self) -> SplitBatch:
        """Every PCP rank knows all of it."""


@dataclass(frozen=True)
class AscendSFAIndexerMetadata:
    batch: PagedBatch  # the queries that this rank selects for
    slots: Tensor  # int32; in a PCP prefill, for the tokens of all ranks
    runs: list[QueryRun]
    context_bounds: list[int]
    share: QueryShare | None  # which those are, if this rank has other tokens too
    owner: UpdateSource
    source: CommonAttentionMetadata  # whose positions and lengths advance between draft steps
    scored: ScoredQueries | None = None  # what is left of `batch`, if some queries need no scores


class AscendSFAIndexerMetadataBuilder(SparseMetadataBuilder):
    requires_block_table_width = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: SparseCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
        block_table_width: int,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        assert isinstance(kv_cache_spec.layout, ReplicatedLayout)
        self._layout = layout = kv_cache_spec.layout
        self._ops = operators_for(vllm_config)
        self._splitter: BatchSplitter | None = None
        self._context_bounds: list[int] = []
        self._decode_len = 1 + vllm_config.num_speculative_tokens
        # Decodes always share, since a graph keeps the runs of its capture.
        self._longest_sharing = max(_LONGEST_SHARING_QUERY, self._decode_len)
        self._top_k = model_spec(vllm_config).top_k
        self._always_picked = keys_always_picked(vllm_config)

        scheduler = vllm_config.scheduler_config
        pcp_size = vllm_config.parallel_config.prefill_context_parallel_size
        rows = scheduler.max_num_seqs * (2 if pcp_size > 1 else 1)  # PCP cuts a prefill in two
        columns, tokens = block_table_width * layout.dcp_size, scheduler.max_num_batched_tokens
        self._rows = torch.arange(rows, device=device)
        # Graphs keep the addresses of these, so every step is written into them.
        self._table = torch.zeros(rows, columns, dtype=torch.int32, device=device)
        self._slots = self._table.new_empty(tokens)
        self._dealer = TokenDealer(vllm_config)
        self._share_buffers = None
        if settings_of(vllm_config).enable_dsa_cp:
            self._share_buffers = ShareBuffers(rows, columns, tokens, device)

    def follow_split(self, splitter: BatchSplitter) -> None:
        """Under PCP, every rank stores the keys of all, and so needs their slots."""
        self._splitter = splitter

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendSFAIndexerMetadata:
        common = common_attn_metadata
        assert common.positions is not None and common.seq_lens_cpu_upper_bound is not None
        fill_padding_rows(common)
        starts = common.query_start_loc_cpu.numpy()
        query_lens, contexts = starts[1:] - starts[:-1], common.seq_lens_cpu_upper_bound.numpy()
        batch = PagedBatch(common.query_start_loc[1:], common.seq_lens, self._build_table(common))
        share = scored = None
        may_be_graph = query_lens.max() <= self._decode_len
        build_slots = self._gathered_slots if self.spreads_over_pcp(common) else self._own_slots
        slots, covered, num_tokens = build_slots(common), starts[-1], common.positions.shape[0]
        if (token_share := self._dealer.of_step(common)) is not None:
            whole = Queries(batch, query_lens, contexts, np.arange(len(contexts)))
            batch, query_lens, contexts, _ = token_share.cut(whole)
            slots = token_share.dealt_slots(slots)
            covered, num_tokens = query_lens.sum(), token_share.width
        if self._share_buffers is not None and token_share is None:
            tp = get_tp_group()
            dealt = deal(query_lens, tp.world_size, tp.rank_in_group)
            batch, share = self._share_buffers.fill(dealt, batch)
            query_lens = dealt.piece_lens
            contexts = contexts[dealt.piece_requests] - dealt.later_queries
        elif covered < num_tokens:
            block_size = self._layout.block_size
            batch, added = with_padding_requests(batch, covered, num_tokens, block_size)
            query_lens, contexts = np.append(query_lens, added), np.append(contexts, added)
        runs, bounds = _query_runs(query_lens, contexts, self._longest_sharing)
        self._context_bounds = bounds
        if not may_be_graph:
            queries = Queries(batch, query_lens, contexts, np.arange(len(contexts)))
            group = partial(_query_runs, longest_sharing=self._longest_sharing)
            scored = plan_scores(queries, self._always_picked, self._top_k, group)
        return AscendSFAIndexerMetadata(batch, slots, runs, bounds, share, self, common, scored)

    def update_draft_decode_metadata(self, metadata: AscendSFAIndexerMetadata) -> None:
        """The table and the bounds already reach as far as the last draft step does."""
        self._own_slots(metadata.source)
        if self._share_buffers is not None:
            self._share_buffers.count_keys(len(metadata.batch.key_lens), metadata.source.seq_lens)

    def graph_updates(self) -> HostArguments:
        return {"context_bounds": self._context_bounds}

    def _build_table(self, common: CommonAttentionMetadata) -> Tensor:
        pages = first_rows(common.block_table_tensor, common.num_reqs)
        if self._layout.dcp_size == 1:
            return pages
        # Whole rows, since a card would copy a slice of the columns in and out.
        table = self._table[: len(pages)]
        self._layout.expand_table(pages, table.view(*pages.shape, -1))
        return table

    def _own_slots(self, common: CommonAttentionMetadata) -> Tensor:
        assert common.positions is not None
        rows, starts = self._rows[: common.num_reqs], common.query_start_loc
        return self._find_slots(common.block_table_tensor, rows, starts, common.positions)

    def _gathered_slots(self, common: CommonAttentionMetadata) -> Tensor:
        assert self._splitter is not None
        rows, starts, positions, order, stored = self._splitter.last_split()
        slots = self._find_slots(common.block_table_tensor, rows, starts, positions)
        return slots.index_select(0, order).masked_fill_(~stored, -1)

    def _find_slots(self, pages: Tensor, rows: Tensor, starts: Tensor, positions: Tensor) -> Tensor:
        """Every rank's page holds all its positions, as the only rank of a DCP group would."""
        slots, unsharded = self._slots[: len(positions)], (1, 0, 1)
        page_size = self._layout.rows_per_page
        self._ops[FIND_SLOTS](pages, rows, starts, positions, slots, page_size, *unsharded)
        return slots


def _query_runs(
    query_lens: np.ndarray, contexts: np.ndarray, longest_sharing: int
) -> tuple[list[QueryRun], list[int]]:
    """Group short requests by query length, and bound each group's context, all on the host."""
    lens = query_lens.tolist()
    if len(lens) == 1 or (lens and lens[0] <= longest_sharing and lens.count(lens[0]) == len(lens)):
        return [QueryRun(len(lens), lens[0])], [contexts.item(contexts.argmax())]
    starts = np.flatnonzero(np.diff(query_lens, prepend=-1) | (query_lens > longest_sharing))
    sizes = np.diff(starts, append=len(query_lens))
    runs = list(map(QueryRun, sizes.tolist(), query_lens[starts].tolist()))
    return runs, np.maximum.reduceat(contexts, starts).tolist()
