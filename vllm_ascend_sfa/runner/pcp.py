"""Prefill context parallelism (PCP): how a step's tokens are dealt to the ranks."""

import copy
from typing import Any, Self

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.pcp_manager import PCPManager

from vllm_ascend_sfa.indexer.metadata import SplitBatch


class AscendSFAPCPManager(PCPManager):
    """vLLM's split, except that every rank holds a part of every request, with or without DCP.

    vLLM does that only under DCP. Otherwise it shards decodes and may leave a rank no part of a
    short prefill, so ranks would disagree on the graph to replay and on the collectives to join.
    """

    decode_len = 1
    """A request's tokens in a decode step, drafts included."""

    @classmethod
    def for_decodes_of(cls, decode_len: int) -> type[Self]:
        """vLLM's runner takes a class, and chooses the arguments of its constructor."""
        return type(cls.__name__, (cls,), {"decode_len": decode_len})

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "shard_decode_requests": False})

    def replicated_requests(
        self, num_scheduled_tokens: np.ndarray, is_prefilling: np.ndarray
    ) -> np.ndarray:
        chunks = 2 * self.pcp_world_size
        chunk_len = -(-num_scheduled_tokens // chunks)
        last_chunk_empty = (chunks - 1) * chunk_len >= num_scheduled_tokens
        # The scheduler pads a one-token prefill with placeholder drafts. A rank that held only
        # those would take them for a decode.
        return ~is_prefilling | last_chunk_empty | (num_scheduled_tokens <= self.decode_len)

    def prepare_draft_prefill(self, input_batch: InputBatch, input_ids: torch.Tensor) -> None:
        """Every rank holds a batch of decodes whole, so the draft keeps its own inputs for it.

        vLLM would switch to the rank's share, and leave switching back to Python that a graph's
        replay skips.
        """
        self.draft_prefill_batch = None
        if input_batch.has_prefill:
            super().prepare_draft_prefill(input_batch, input_ids)

    def step_buffers(self) -> tuple[InputBuffers, BlockTables]:
        """The input buffers and block tables that a partitioned batch's metadata points into."""
        tables, rows = copy.copy(self._block_tables), self._local_block_tables
        assert tables and rows and self._gathered_kv_slot_mappings is not None
        tables.input_block_tables = list(rows)
        tables.slot_mappings = self._gathered_kv_slot_mappings
        return self.input_buffers, tables

    def last_split(self) -> SplitBatch:
        whole, local = self.global_batch, self._local_batch
        order, stored = self._padded_gather_idx, self._gathered_kv_write_mask
        assert local is not None and order is not None and stored is not None
        row_of_state = np.empty(whole.idx_mapping_np.max() + 1, dtype=np.int64)
        row_of_state[local.idx_mapping_np] = np.arange(local.num_reqs)
        rows = async_tensor_h2d(row_of_state[whole.idx_mapping_np], device=self.device)
        return SplitBatch(rows, whole.query_start_loc, whole.positions, order, stored)
