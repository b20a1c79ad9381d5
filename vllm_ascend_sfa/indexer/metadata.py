"""The indexer's view of a step: the replicated block table and slots.

vLLM's table and slots address the DCP-sharded main cache. The indexer's are derived here from that
table and the positions, with no collective and nothing from the attention's metadata.
"""

from dataclasses import dataclass

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun, request_of_tokens
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout
from vllm_ascend_sfa.device.base import HostArguments
from vllm_ascend_sfa.graph.updates import UpdateSource
from vllm_ascend_sfa.indexer.query_share import QueryShare, ShareBuffers, deal
from vllm_ascend_sfa.options.additional import splits_selection
from vllm_ascend_sfa.paged.backend import SparseMetadataBuilder
from vllm_ascend_sfa.paged.layer import SparseCacheSpec
from vllm_ascend_sfa.paged.pcp import AscendSFAPCPManager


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

        # Graphs keep the addresses of these two, so every step is written into them.
        scheduler = vllm_config.scheduler_config
        pcp_size = vllm_config.parallel_config.prefill_context_parallel_size
        rows = scheduler.max_num_seqs * (2 if pcp_size > 1 else 1)  # PCP cuts a prefill in two
        columns = block_table_width * self._layout.dcp_size
        self._table = torch.zeros(rows, columns, dtype=torch.int32, device=device)
        self._slots = self._table.new_empty(scheduler.max_num_batched_tokens * pcp_size)
        self._share_buffers = None
        if splits_selection(vllm_config):
            self._share_buffers = ShareBuffers(rows, columns, len(self._slots), device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendSFAIndexerMetadata:
        common = common_attn_metadata
        contexts = common.seq_lens_cpu_upper_bound.numpy()
        query_lens = _query_lens(common, contexts)
        table = self._build_table(common, int(contexts.max()))
        batch, share = PagedBatch(common.query_start_loc[1:], common.seq_lens, table), None
        if self._share_buffers is not None:
            tp = get_tp_group()
            dealt = deal(query_lens, tp.world_size, tp.rank_in_group)
            batch, share = self._share_buffers.fill(dealt, batch)
            query_lens = dealt.piece_lens
            contexts = (contexts[dealt.piece_requests] - dealt.later_queries).clip(min=0)
        runs, self._context_bounds = _query_runs(query_lens, contexts)
        slots = self._build_slots(common)
        return AscendSFAIndexerMetadata(batch, slots, runs, self._context_bounds, share, owner=self)

    def graph_updates(self) -> HostArguments:
        return {"context_bounds": self._context_bounds}

    def _build_table(self, common: CommonAttentionMetadata, longest_context: int) -> torch.Tensor:
        layout = self._layout
        pages = common.block_table_tensor[: common.num_reqs]
        if layout.dcp_size == 1:
            return pages
        table = self._table[: common.num_reqs]
        # Columns past the longest context keep older ids, which are in range and never used.
        live_pages = pages[:, : max(-(-longest_context // layout.rows_per_page), 1)]
        live = layout.expand_table(live_pages, table[:, : live_pages.shape[1] * layout.dcp_size])
        live.masked_fill_((common.seq_lens == 0).unsqueeze(1), 0)
        return table

    def _build_slots(self, common: CommonAttentionMetadata) -> torch.Tensor:
        if self.spreads_over_pcp(common):
            assert self.pcp_manager is not None
            rows, positions = self.pcp_manager.gathered_tokens()
        else:
            positions = common.positions
            rows = request_of_tokens(common.query_start_loc[1:], positions.shape[0])
            rows[common.num_actual_tokens :].fill_(-1)
        slots = self._layout.slots(common.block_table_tensor, rows, positions)
        # The tables of idle and warm-up steps name only the null block. They store nothing.
        slots.masked_fill_(slots < self._layout.rows_per_page, -1)
        return self._slots[: slots.shape[0]].copy_(slots)


def _query_lens(common: CommonAttentionMetadata, contexts: np.ndarray) -> np.ndarray:
    """A batch that is padded to a graph counts as full, and so has the runs of its capture."""
    lens = np.diff(common.query_start_loc_cpu.numpy())
    fills_graph = len(lens) * lens[0] == common.positions.shape[0] == common.num_actual_tokens
    if fills_graph and ((lens == lens[0]) | ((lens == 0) & (contexts == 0))).all():
        return np.full_like(lens, lens[0])
    return lens


def _query_runs(query_lens: np.ndarray, contexts: np.ndarray) -> tuple[list[QueryRun], list[int]]:
    """Group the requests by query length, and bound each group's context, all on the host."""
    starts = np.flatnonzero(np.diff(query_lens, prepend=-1))
    sizes = np.diff(starts, append=len(query_lens))
    runs = list(map(QueryRun, sizes.tolist(), query_lens[starts].tolist()))
    return runs, np.maximum.reduceat(contexts, starts).tolist()
