"""The batch's block tables and cache slots, from the tensors behind vLLM's address tables."""

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.block_table import BlockTables

from vllm_ascend_sfa.runner.indexing import arange_like, find_owners, take


def gather_block_tables(
    tables: BlockTables,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Copy the batch's rows and zero the padding rows.

    As in vLLM, entries past a request's last block are stale block ids. The number of columns
    copied comes from the host, so this must not be captured in a graph.
    """
    num_reqs = len(idx_mapping)
    num_rows = num_reqs_padded
    if out is None:
        out = tuple(tables.input_block_tables)
        num_rows = max(num_rows, tables._num_dirty_rows)
        tables._num_dirty_rows = num_reqs

    for group, gathered in enumerate(out):
        width = int(tables.num_blocks.np[group].max())
        rows = tables.block_tables[group].gpu[:, :width][idx_mapping]
        reach = tables._sliding_window_reach[group]
        if reach > 0 and num_computed_tokens is not None:
            # Blocks below the window may already belong to another request.
            first_block = (num_computed_tokens[idx_mapping] - reach) // tables.block_sizes[group]
            rows.masked_fill_(arange_like(width, rows) < first_block.unsqueeze(1), 0)
        gathered[:num_reqs, :width] = rows
        if num_rows > num_reqs:
            gathered[num_reqs:num_rows].zero_()
    return tuple(gathered[:num_reqs_padded] for gathered in out)


def compute_slot_mappings(
    tables: BlockTables,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's slot in this rank's caches, as [groups, num_tokens_padded].

    Padding, requests mapped to -1 and tokens that another DCP rank stores get `PAD_SLOT_ID`.
    """
    slot_mappings = tables.slot_mappings if out is None else out
    slot_mappings.fill_(PAD_SLOT_ID)
    positions = positions[:num_tokens_padded]
    items = arange_like(len(positions), query_start_loc)
    reqs = take(idx_mapping, find_owners(query_start_loc, len(idx_mapping), items))
    is_real = (items < query_start_loc[len(idx_mapping)]) & (reqs >= 0)

    for group, block_size in enumerate(tables.block_sizes):
        if not tables._slot_mapping_enabled[group]:
            continue
        local, is_stored = positions, is_real
        if tables.cp_size > 1:
            is_sharded, interleave = tables.dcp_sharded[group], tables.cp_interleave
            run = positions // interleave
            in_shard = run // tables.cp_size * interleave + positions % interleave
            local = torch.where(is_sharded, in_shard, positions)
            is_stored = is_real & ~(is_sharded & (run % tables.cp_size != tables.cp_rank))
        table = tables.block_tables[group].gpu
        # Padding tokens keep the positions of earlier steps.
        columns = (local // block_size).clamp_(0, table.shape[1] - 1)
        slots = table[reqs, columns].long().mul_(block_size).add_(local % block_size)
        slot_mappings[group, : len(positions)] = torch.where(is_stored, slots, PAD_SLOT_ID)
    return slot_mappings[:, :num_tokens_padded]
