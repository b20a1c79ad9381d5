"""The attention's view of a step: local slots, and under DCP which rows take which path."""

from dataclasses import dataclass

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ascend_sfa.attention.prefill import PrefillPlan, PrefillPlanner
from vllm_ascend_sfa.attention.split_decodes import SplitDecodes
from vllm_ascend_sfa.cache.backend import SparseMetadataBuilder
from vllm_ascend_sfa.cache.batch import PagedBatch, Queries, first_rows
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.cache.padding import fill_padding_rows, with_padding_requests
from vllm_ascend_sfa.cache.spec import SparseCacheSpec
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.token_share import TokenDealer, TokenShare


@dataclass(frozen=True)
class AscendSFAMetadata:
    """`batch` and `slots` are views of the runner's own buffers, so graphs need no updates."""

    batch: PagedBatch
    slots: torch.Tensor  # in a PCP prefill, for the tokens of all ranks
    num_decode_tokens: int  # under DCP, the leading tokens whose queries go to the shards
    prefill: PrefillPlan | None  # unless one operator or the shards serve all of `batch`
    # In a split step, the slots are in dealt order and the queries are this rank's share.
    token_share: TokenShare | None = None
    split_decodes: SplitDecodes | None = None


class AscendSFAMetadataBuilder(SparseMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: SparseCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        assert isinstance(kv_cache_spec.layout, ShardedLayout)
        self._layout = kv_cache_spec.layout
        self._uses_pcp = vllm_config.parallel_config.prefill_context_parallel_size > 1
        self._decode_len = 1 + vllm_config.num_speculative_tokens
        self._planner = PrefillPlanner(vllm_config, self._layout)
        self._dealer, self._all_heads = TokenDealer(vllm_config), model_spec(vllm_config).heads

    def follow_blocks(self, table: np.ndarray) -> None:
        """`table` is the runner's block table for all its requests, kept up to date on the host."""
        self._planner.block_table = table

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AscendSFAMetadata:
        common = common_attn_metadata
        assert common.positions is not None
        fill_padding_rows(common)
        table = first_rows(common.block_table_tensor, common.num_reqs)
        batch = PagedBatch(common.query_start_loc[1:], common.seq_lens, table)
        num_tokens = common.positions.shape[0]
        slots = common.slot_mapping
        if not self.spreads_over_pcp(common):
            # Every PCP rank holds the same decodes, and vLLM gives their slots to the first.
            slots = first_rows(slots, num_tokens)

        starts = common.query_start_loc_cpu.numpy()
        if (first := self._first_prefill(common)) is not None:
            assert common.seq_lens_cpu_upper_bound is not None
            lens, contexts = np.diff(starts), common.seq_lens_cpu_upper_bound.numpy()
            queries = Queries(batch, lens, contexts, np.arange(len(lens)))
            if (share := self._dealer.of_step(common)) is not None:
                return self._of_share(share, common, first, queries, share.dealt_slots(slots))
            if plan := self._planner.plan(common, first, queries, num_tokens):
                return AscendSFAMetadata(batch, slots, int(starts[first]), plan)
        covering, _ = with_padding_requests(batch, starts[-1], num_tokens, self._layout.block_size)
        return AscendSFAMetadata(covering, slots, num_tokens, None)

    def update_draft_decode_metadata(self, metadata: AscendSFAMetadata) -> None:
        """The speculator has advanced the lengths and the slots in place."""

    def _of_share(
        self,
        share: TokenShare,
        common: CommonAttentionMetadata,
        first_prefill: int,
        whole: Queries,
        slots: torch.Tensor,
    ) -> AscendSFAMetadata:
        """Under DCP only the decodes read `batch`, and every rank attends for all of them."""
        sharded, decode_tokens = self._layout.dcp_size > 1, int(whole.lens[:first_prefill].sum())
        own = share.cut(whole, on_device=not sharded)
        plan = self._planner.plan(common, first_prefill, own, share.width, self._all_heads)
        batch, block_size = own.batch, self._layout.block_size
        if plan is None:
            batch, _ = with_padding_requests(batch, own.lens.sum(), share.width, block_size)
        decodes = SplitDecodes.of(share, decode_tokens) if sharded and decode_tokens else None
        return AscendSFAMetadata(batch, slots, decode_tokens, plan, share, decodes)

    def _first_prefill(self, common: CommonAttentionMetadata) -> int | None:
        """vLLM sorts the prefills' rows last, by the same test."""
        if self._uses_pcp:
            # A rank's share of a prefill can be one token, which its peers do not hold.
            assert common.is_prefilling is not None
            prefills = common.is_prefilling.numpy()[: common.num_reqs]
        else:
            # vLLM may replay a decode graph for a one-token chunk, so that must count as a decode.
            starts = common.query_start_loc_cpu.numpy()
            prefills = starts[1:] - starts[:-1] > self._decode_len
        first = int(prefills.argmax())
        return first if prefills[first] else None
