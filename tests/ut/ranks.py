"""One rank's share of a step, prepared by vLLM's own buffers, block tables and PCP split."""

from dataclasses import replace

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from tests.ut.steps import OPS, int32, poisoned_cache
from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.attention.metadata import AscendSFAMetadataBuilder
from vllm_ascend_sfa.cache.formats import indexer_format, main_format
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder
from vllm_ascend_sfa.runner.inputs.staged_writes import host_copy
from vllm_ascend_sfa.runner.pcp import AscendSFAPCPManager
from vllm_ascend_sfa.runner.replacements import register_runner_kernels
from vllm_ascend_sfa.settings.layers import layer_spec

CPU = torch.device("cpu")
JUNK_POSITION = 999_999
ATTENTION, INDEXER = "layers.0.attn", "layers.0.indexer"


class Rank:
    """Both builders, for tables of `columns` columns. Only the PCP size comes from `config`."""

    def __init__(
        self, config, columns, block_size=128, dcp_size=1, interleave=1, dcp_rank=0, pcp_rank=0
    ):
        register_runner_kernels()
        self.config = config
        self.layout = ShardedLayout(block_size, dcp_size, interleave)
        main = cache_spec(main_format(torch.float32), self.layout)
        keys = cache_spec(indexer_format(torch.float32), ReplicatedLayout(block_size, dcp_size))
        self.attention = AscendSFAMetadataBuilder(main, [ATTENTION], config, CPU)
        self.indexer = AscendSFAIndexerMetadataBuilder(keys, [INDEXER], config, CPU, columns)

        scheduler = config.scheduler_config
        requests, tokens = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
        self._buffers = InputBuffers(requests, tokens, CPU)
        self._tables = BlockTables(
            [block_size], requests, tokens, [columns], CPU, dcp_size, dcp_rank, interleave
        )
        self.attention.follow_blocks(host_copy(self._tables.block_tables[0]))
        self.pcp = None
        if (pcp_size := config.parallel_config.prefill_context_parallel_size) > 1:
            self.pcp = AscendSFAPCPManager(
                pcp_world_size=pcp_size,
                pcp_rank=pcp_rank,
                device=CPU,
                shard_decode_requests=dcp_size == 1,
                max_num_reqs=requests,
                max_num_tokens=tokens,
                block_tables=self._tables,
                dcp_world_size=dcp_size,
                dcp_rank=dcp_rank,
                cp_interleave=interleave,
            )
            self.indexer.follow_split(self.pcp)

    def prepare(self, step):
        """The builders' input. `held` then lists this rank's tokens of `step`, -1 for padding."""
        batch = self._whole_batch(step)
        if self.pcp:
            eager = BatchExecutionDescriptor(CUDAGraphMode.NONE, step.num_tokens, None)
            batch = self.pcp.partition_batch(batch, eager)
            tables, slots = self.pcp.prepare_attn(batch)
        else:
            tables = self._tables.gather_block_tables(batch.idx_mapping, batch.num_reqs)
            slots = self._tables.compute_slot_mappings(
                batch.idx_mapping, batch.query_start_loc, batch.positions, step.num_tokens
            )
        self.held = (batch.input_ids - 1).tolist()
        return CommonAttentionMetadata(
            query_start_loc=batch.query_start_loc,
            query_start_loc_cpu=torch.from_numpy(batch.query_start_loc_np),
            seq_lens=batch.seq_lens,
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound,
            num_reqs=batch.num_reqs,
            # A batch with padding requests is a graph's, and there vLLM counts the padding in.
            num_actual_tokens=batch.num_tokens if step.lengths[-1] else step.num_tokens,
            max_query_len=int(batch.num_scheduled_tokens.max()),
            max_seq_len=max(step.lengths),
            block_table_tensor=tables[0],
            slot_mapping=slots[0],
            dcp_local_seq_lens_cpu_upper_bound=(
                batch.pcp.dcp_local_seq_lens_cpu_upper_bound if self.pcp else None
            ),
            positions=batch.positions,
            is_prefilling=torch.from_numpy(batch.is_prefilling_np),
            req_idx=batch.idx_mapping_np,
        )

    def build(self, step):
        """The attention's metadata and the indexer's."""
        common = self.prepare(step)
        return self.attention.build(0, common), self.indexer.build(0, common)

    def running(self, step):
        """The forward context of `step`, for every cache layer that was built with the config."""
        attention, indexer = self.build(step)
        names = self.config.compilation_config.static_forward_context
        by_layer = {name: indexer if "indexer" in name else attention for name in names}
        return set_forward_context(by_layer, self.config)

    def _whole_batch(self, step):
        count, live = len(step.requests), len(step.tokens)
        # vLLM's request slots are not in batch order.
        states = np.arange(self._buffers.max_num_reqs)[::-1][:count].copy()
        for state, blocks, length in zip(states.tolist(), step.table, step.lengths, strict=True):
            blocks = blocks if length else [0] * len(blocks)  # as a graph's padding rows have
            self._tables.append_block_ids(state, (blocks,), overwrite=True)
        self._tables.apply_staged_writes()

        batch = InputBatch.make_dummy(count, max(step.num_tokens, count), self._buffers)
        batch.query_start_loc.copy_(int32(step.query_starts))
        batch.seq_lens.copy_(int32(step.lengths))
        batch.input_ids[:live] = torch.arange(live) + 1
        batch.positions.fill_(JUNK_POSITION)[:live] = int32([p for _, p in step.tokens])
        queries, lengths = np.int32(step.query_lens), np.int32(step.lengths)
        prefilling = np.array(step.prefilling)
        return replace(
            batch,
            idx_mapping=torch.from_numpy(states),
            idx_mapping_np=states,
            num_scheduled_tokens=queries,
            num_tokens=live,
            num_tokens_after_padding=step.num_tokens,
            query_start_loc_np=np.int32(step.query_starts),
            seq_lens_cpu_upper_bound=int32(step.lengths),
            num_computed_tokens_np=lengths - queries,
            prefill_len_np=np.where(prefilling, lengths, lengths - queries),
            is_prefilling_np=prefilling,
            has_prefill=prefilling.any(),
            input_ids=batch.input_ids[: step.num_tokens],
            positions=batch.positions[: step.num_tokens],
        )


def pcp_ranks(config, step, block_size, dcp_size, interleave=1):
    """Every PCP rank. The DCP group is ordered PCP first."""
    size = config.parallel_config.prefill_context_parallel_size
    columns = len(step.table[0])
    return [
        Rank(config, columns, block_size, dcp_size, interleave, rank % dcp_size, rank)
        for rank in range(size)
    ]


def gathered_blocks(metadata):
    """The blocks of each gather of a step under DCP."""
    uses = metadata.prefill.uses if metadata.prefill else []
    return [use.blocks.tolist() for use in uses if use.blocks is not None]


def cache_layers(config):
    layer = layer_spec(config, 0)
    return AttentionLayer(ATTENTION, layer, config, OPS, 8, 1.0), IndexerLayer(
        INDEXER, layer, config, OPS
    )


def bind_poisoned_cache(layer, num_blocks):
    spec = layer.spec
    blocks = num_blocks * spec.layout.rows_per_page // spec.block_size
    layer.kv_cache = poisoned_cache(spec.format, blocks, spec.block_size)
