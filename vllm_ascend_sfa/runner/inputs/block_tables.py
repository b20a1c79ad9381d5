"""The batch's block tables and cache slots, from the tensors behind vLLM's address tables."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.block_table import BlockTables

from vllm_ascend_sfa.ops.indexing import arange_like, take
from vllm_ascend_sfa.ops.step_inputs import FIND_SLOTS
from vllm_ascend_sfa.runner.operators import step_operators


def gather_block_tables(
    tables: BlockTables,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Copy the batch's rows and zero the padding rows.

    As in vLLM, entries past a request's last block are stale block ids. Whole rows are copied,
    since a card would copy a slice of the columns in and out.
    """
    num_reqs, used_rows = len(idx_mapping), num_reqs_padded
    if out is None:
        out = tuple(tables.input_block_tables)
        used_rows, tables._num_dirty_rows = tables._num_dirty_rows, num_reqs

    for group, gathered in enumerate(out):
        table = tables.block_tables[group].gpu
        rows = torch.index_select(table, 0, idx_mapping, out=gathered[:num_reqs])
        reach = tables._sliding_window_reach[group]
        if reach > 0 and num_computed_tokens is not None:
            # Blocks below the window may already belong to another request.
            first = (take(num_computed_tokens, idx_mapping) - reach) // tables.block_sizes[group]
            rows.masked_fill_(arange_like(rows.shape[1], rows) < first.unsqueeze(1), 0)
        if used_rows > num_reqs:
            gathered[num_reqs:used_rows].zero_()
    return tuple(gathered[:num_reqs_padded] for gathered in out)


def compute_slot_mappings(
    tables: BlockTables,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's slot in this rank's main caches, as [groups, num_tokens_padded].

    Every cache group of the plugin's has slots, and is sharded under DCP.
    """
    slots = (tables.slot_mappings if out is None else out)[:, :num_tokens_padded]
    batch = idx_mapping, query_start_loc, positions[:num_tokens_padded]
    shard = tables.cp_size, tables.cp_rank, tables.cp_interleave
    for table, own, block_size in zip(tables.block_tables, slots, tables.block_sizes, strict=True):
        step_operators()[FIND_SLOTS](table.gpu, *batch, own, block_size, *shard)
    return slots
