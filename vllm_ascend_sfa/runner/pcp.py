"""Prefill context parallelism (PCP): how a step's tokens are dealt to the ranks."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.pcp_manager import PCPManager


class GatheredTokens(NamedTuple):
    """The padded tokens of all PCP ranks, in the order in which an all-gather returns them."""

    rows: torch.Tensor  # a row of this rank's block table
    positions: torch.Tensor
    stored: torch.Tensor  # false for padding and for second copies


class AscendSFAPCPManager(PCPManager):
    """vLLM's split, except that every rank holds a part of every request, with or without DCP.

    vLLM does that only under DCP. Otherwise it shards decodes and may leave a rank no part of a
    short prefill, so ranks would disagree on the graph to replay and on the collectives to join.
    """

    decode_len = 1
    """A request's tokens in a decode step, drafts included."""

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

    def prepare_draft_prefill(self, input_batch: Any, input_ids: torch.Tensor) -> None:
        """Every rank holds a batch of decodes whole, so the draft keeps its own inputs for it.

        vLLM would switch to the rank's share, and leave switching back to Python that a graph's
        replay skips.
        """
        self.draft_prefill_batch = None
        if input_batch.has_prefill:
            super().prepare_draft_prefill(input_batch, input_ids)

    def step_buffers(self) -> tuple[Any, Any]:
        """The input buffers and block tables that a partitioned batch's metadata points into."""
        tables = copy.copy(self._block_tables)
        tables.input_block_tables = list(self._local_block_tables)
        tables.slot_mappings = self._gathered_kv_slot_mappings
        return self.input_buffers, tables

    def gathered_tokens(self) -> GatheredTokens:
        """Describe the batch that was partitioned last. Every rank knows all of it."""
        whole, local = self.global_batch, self._local_batch
        row_of_state = np.empty(whole.idx_mapping_np.max() + 1, dtype=np.int32)
        row_of_state[local.idx_mapping_np] = np.arange(local.num_reqs)
        token_rows = row_of_state[whole.idx_mapping_np].repeat(whole.num_scheduled_tokens)
        order = self._padded_gather_idx
        rows = async_tensor_h2d(token_rows, device=self.device).index_select(0, order)
        positions = whole.positions.index_select(0, order)
        return GatheredTokens(rows, positions, self._gathered_kv_write_mask)
