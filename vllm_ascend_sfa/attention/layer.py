"""One layer's main cache: store this step's rows, then attend to the picked positions."""

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group

from vllm_ascend_sfa.attention.backend import AscendSFABackend
from vllm_ascend_sfa.attention.dcp_decode import (
    exchange_workspace_bytes,
    gather_heads,
    merge_shards,
)
from vllm_ascend_sfa.attention.dcp_prefill import gather_cache, gather_workspace_bytes
from vllm_ascend_sfa.attention.metadata import AscendSFAMetadata
from vllm_ascend_sfa.cache.batch import request_of_tokens
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.models import LayerSpec
from vllm_ascend_sfa.ops.attention import (
    PARTIAL_ATTENTION,
    PARTIAL_ATTENTION_C8,
    SPARSE_ATTENTION,
    SPARSE_ATTENTION_C8,
)
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog import STORE_LATENT
from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.per_forward import shared_result
from vllm_ascend_sfa.stored_rows import rows_for_slots


class AttentionLayer(CacheLayer[AscendSFAMetadata]):
    backend = AscendSFABackend
    row_width = LATENT_WIDTH + ROPE_WIDTH

    def __init__(
        self,
        name: str,
        layer: LayerSpec,
        config: VllmConfig,
        ops: Operators,
        num_heads: int,
        scale: float,
    ) -> None:
        parallel = config.parallel_config
        layout = ShardedLayout(
            config.cache_config.block_size,
            parallel.decode_context_parallel_size,
            parallel.cp_kv_cache_interleave_size,
        )
        super().__init__(name, cache_spec(layer.main_format, layout), config, layer.window)
        self._layout = layout
        self._ops = ops
        is_c8 = self.spec.format.quantised
        self._attention = SPARSE_ATTENTION_C8 if is_c8 else SPARSE_ATTENTION
        self._partial_attention = PARTIAL_ATTENTION_C8 if is_c8 else PARTIAL_ATTENTION
        self.num_heads = num_heads
        self._scale = scale

    def dcp_workspace_bytes(self, max_context: int, max_decode_tokens: int) -> int:
        """What DCP allocates beyond the operators' own workspace."""
        return max(
            gather_workspace_bytes(self._layout, self.spec.format, max_context),
            exchange_workspace_bytes(self._layout.dcp_size, max_decode_tokens, self.num_heads),
        )

    @property
    def takes_packed_query(self) -> bool:
        return self.spec.format.quantised or self._layout.dcp_size > 1

    def store(self, rows: torch.Tensor, slots: torch.Tensor, cache: Planes) -> None:
        weight, rope = torch.ones_like(rows[0, :LATENT_WIDTH]), Rope.of_position_zero(rows)
        self._ops[STORE_LATENT](rows, weight, 1.0, rope, slots, cache)

    def store_step(
        self, rows: torch.Tensor, norm_weight: torch.Tensor, epsilon: float, rope: Rope
    ) -> None:
        """Norm, rotate and store this step's rows [T, 576]."""
        step = self.step_metadata()
        if step is not None:
            rows, rope = rows_for_slots(rows, rope, step.slots)
            self._ops[STORE_LATENT](rows, norm_weight, epsilon, rope, step.slots, self.kv_cache)

    def forward(
        self, latent: torch.Tensor, rope: torch.Tensor, picks: torch.Tensor, reused: bool = False
    ) -> torch.Tensor:
        """Attend with latent [T, N, 512] and rope [T, N, 64].

        `reused` says that the picks are an earlier layer's, less any outside this one's window.
        """
        step = self.step_metadata()
        if step is None:
            return latent.new_zeros(latent.shape)

        attend = self._ops[self._attention]
        if self._layout.dcp_size == 1:
            return attend(latent, rope, self.kv_cache, picks, step.batch, self._scale)
        if not step.gathers:
            return self._attend_in_shards(latent, rope, self._shard_slots(picks, step, reused))

        out = latent.new_zeros(latent.shape)
        if step.num_decode_tokens:
            tokens = slice(step.num_decode_tokens)
            slots = self._shard_slots(picks[tokens], step, reused)
            out[tokens] = self._attend_in_shards(latent[tokens], rope[tokens], slots)
        for tokens, blocks, batch in step.gathers:
            cache = gather_cache(self._layout, self.kv_cache, blocks, get_dcp_group().all_gather)
            out[tokens] = attend(
                latent[tokens], rope[tokens], cache, picks[tokens], batch, self._scale
            )
            del cache  # the workspace holds one gather at a time
        return out

    def _shard_slots(
        self, picks: torch.Tensor, step: AscendSFAMetadata, reused: bool
    ) -> torch.Tensor:
        """The picks as rows of this rank's shard. Layers with one `step` have one block table."""

        def find_requests() -> torch.Tensor:
            return request_of_tokens(step.batch.query_ends, picks.shape[0]).unsqueeze(1)

        def map_picks() -> torch.Tensor:
            requests = shared_result("requests", step, find_requests)
            rank = get_dcp_group().rank_in_group
            return self._layout.picked_slots(step.batch.block_table, requests, picks, rank)

        if reused and self.window:
            return map_picks()  # not shared, since a later layer may see more
        return shared_result("shard slots", step, map_picks, renew=not reused)

    def _attend_in_shards(
        self, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        out, lse = self._ops[self._partial_attention](
            *gather_heads(latent, rope), self.kv_cache, slots, self._scale
        )
        return merge_shards(out.to(latent.dtype), lse, self.num_heads)
