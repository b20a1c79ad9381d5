"""The indexer's view of a step: the replicated block table and slots.

vLLM's table and slots address the DCP-sharded main cache. The indexer's are derived here from that
table and the positions, with no collective and nothing from the attention's metadata.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.cache.backend import SparseMetadataBuilder
from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun, first_rows
from vllm_ascend_sfa.cache.layer import SparseCacheSpec
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, SlotBuffers
from vllm_ascend_sfa.device.base import HostArguments
from vllm_ascend_sfa.graph.updates import UpdateSource
from vllm_ascend_sfa.indexer.query_share import QueryShare, ShareBuffers, deal
from vllm_ascend_sfa.runner.pcp import AscendSFAPCPManager
from vllm_ascend_sfa.settings.additional import splits_selection

# A run is scored against its longest context, which costs longer requests more than sharing saves.
_LONGEST_SHARING_QUERY = 32


@dataclass(frozen=True)
class AscendSFAIndexerMetadata:
    batch: PagedBatch  # the queries that this rank selects for
    slots: torch.Tensor  # int32; in a PCP prefill, for the tokens of all ranks
    runs: list[QueryRun]
    context_bounds: list[int]
    share: QueryShare | None  # which those are, if they are not all
    owner: UpdateSource


class AscendSFAIndexerMetadataBuilder(SparseMetadataBuilder):
    requires_block_table_width = True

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
        self._layout = kv_cache_spec.layout
        self.pcp_manager: AscendSFAPCPManager | None = None  # the runner's, under PCP
        self._context_bounds: list[int] = []
        # Decodes always share, since a graph keeps the runs of its capture.
        self._longest_sharing = max(_LONGEST_SHARING_QUERY, 1 + vllm_config.num_speculative_tokens)

        # Graphs keep the addresses of these two, so every step is written into them.
        scheduler = vllm_config.scheduler_config
        pcp_size = vllm_config.parallel_config.prefill_context_parallel_size
        rows = scheduler.max_num_seqs * (2 if pcp_size > 1 else 1)  # PCP cuts a prefill in two
        columns = block_table_width * self._layout.dcp_size
        self._table = torch.zeros(rows, columns, dtype=torch.int32, device=device)
        tokens = scheduler.max_num_batched_tokens * pcp_size
        self._buffers = SlotBuffers.empty(tokens, device)
        self._scratch = self._table.new_empty(rows * block_table_width)
        self._table_width = block_table_width
        # Where each token's request starts in the scheduler's table. Decodes upload nothing.
        starts = torch.arange(rows, dtype=torch.int32, device=device) * block_table_width
        self._decode_row_starts = {
            length: starts.unsqueeze(1).expand(-1, length).flatten()
            for length in (1, 1 + vllm_config.num_speculative_tokens)
        }
        self._row_starts = self._table.new_empty(tokens)
        # Cutting a view takes as long as a launch, and decode steps repeat a few sizes.
        self._views = lru_cache(maxsize=1024)(self._cut_views)
        self._table_views = lru_cache(maxsize=1024)(self._cut_table)
        self._share_buffers = None
        if splits_selection(vllm_config):
            self._share_buffers = ShareBuffers(rows, columns, tokens, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendSFAIndexerMetadata:
        common = common_attn_metadata
        starts = common.query_start_loc_cpu.numpy()
        contexts = common.seq_lens_cpu_upper_bound.numpy()
        queries = starts.item(-1)
        query_ends = common.query_start_loc[1:]
        query_lens = _query_lens(common, starts, contexts)
        runs, bounds = _query_runs(query_lens, contexts, self._longest_sharing)
        shared_len = runs[0].query_len if len(runs) == 1 else None
        table = self._build_table(common, max(bounds), has_padding=queries == starts.item(-2))
        batch, share = PagedBatch(query_ends, common.seq_lens, table), None
        if self._share_buffers is not None:
            tp = get_tp_group()
            dealt = deal(query_lens, tp.world_size, tp.rank_in_group)
            batch, share = self._share_buffers.fill(dealt, batch)
            contexts = (contexts[dealt.piece_requests] - dealt.later_queries).clip(min=0)
            runs, bounds = _query_runs(dealt.piece_lens, contexts, self._longest_sharing)
        self._context_bounds = bounds
        if self.spreads_over_pcp(common):
            slots = self._build_gathered_slots(common)
        else:
            slots = self._build_slots(common, query_lens, queries, shared_len)
        return AscendSFAIndexerMetadata(batch, slots, runs, bounds, share, owner=self)

    def graph_updates(self) -> HostArguments:
        return {"context_bounds": self._context_bounds}

    def _cut_views(self, count: int, query_len: int | None) -> tuple[torch.Tensor, SlotBuffers]:
        row_starts = self._row_starts if query_len is None else self._decode_row_starts[query_len]
        return row_starts[:count], SlotBuffers(*(buffer[:count] for buffer in self._buffers))

    def _cut_table(self, rows: int, pages: int) -> tuple[torch.Tensor, ...]:
        """The table of `rows` requests, its first pages as [rows, pages, DCP size], and scratch."""
        table = self._table[:rows]
        live = table.unflatten(1, (-1, self._layout.dcp_size))[:, :pages]
        return table, live, self._scratch[: rows * pages].view(rows, pages)

    def _build_table(
        self, common: CommonAttentionMetadata, longest_context: int, has_padding: bool
    ) -> torch.Tensor:
        layout = self._layout
        pages = first_rows(common.block_table_tensor, common.num_reqs)
        if layout.dcp_size == 1:
            return pages
        # Columns past the longest context keep older ids, which are in range and never used.
        if (columns := max(-(-longest_context // layout.rows_per_page), 1)) < pages.shape[1]:
            pages = pages[:, :columns]
        table, live, scratch = self._table_views(*pages.shape)
        layout.expand_table(pages, scratch, live)
        if has_padding:
            empty = torch.eq(common.seq_lens, 0, out=self._buffers.unused[: common.num_reqs])
            live.masked_fill_(empty.view(-1, 1, 1), 0)
        return table

    def _build_slots(
        self,
        common: CommonAttentionMetadata,
        query_lens: np.ndarray,
        queries: int,
        shared_len: int | None,
    ) -> torch.Tensor:
        padded, count = common.positions.shape[0], min(queries, common.num_actual_tokens)
        if shared_len in self._decode_row_starts:
            row_starts, buffers = self._views(count, shared_len)
        else:
            row_starts, buffers = self._views(count, None)
            starts = np.arange(len(query_lens), dtype=np.int32) * self._table_width
            async_tensor_h2d(starts.repeat(query_lens)[:count], out=row_starts)
        positions = first_rows(common.positions, count)
        slots = self._layout.slots(common.block_table_tensor, row_starts, positions, buffers)
        if count < padded:
            slots = self._buffers.slots[:padded]
            slots[count:].fill_(-1)
        return slots

    def _build_gathered_slots(self, common: CommonAttentionMetadata) -> torch.Tensor:
        assert self.pcp_manager is not None
        rows, positions, stored = self.pcp_manager.gathered_tokens()
        row_starts, buffers = self._views(rows.shape[0], None)
        torch.mul(rows, self._table_width, out=row_starts)
        slots = self._layout.slots(common.block_table_tensor, row_starts, positions, buffers)
        return slots.masked_fill_(~stored, -1)


def _query_lens(
    common: CommonAttentionMetadata, starts: np.ndarray, contexts: np.ndarray
) -> np.ndarray:
    """A batch that is padded to a graph counts as full, and so has the runs of its capture."""
    lens = starts[1:] - starts[:-1]
    if lens[-1]:
        return lens
    fills_graph = len(lens) * lens[0] == common.positions.shape[0] == common.num_actual_tokens
    if fills_graph and ((lens == lens[0]) | ((lens == 0) & (contexts == 0))).all():
        return np.full_like(lens, lens[0])
    return lens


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
