"""One layer's main cache: store this step's rows, then attend to the picked positions."""

from collections.abc import Callable

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group

from vllm_ascend_sfa.attention.backend import AscendSFABackend
from vllm_ascend_sfa.attention.dcp_decode import (
    exchange,
    exchange_workspace_bytes,
    gather_heads,
)
from vllm_ascend_sfa.attention.dcp_prefill import gather_workspace_bytes
from vllm_ascend_sfa.attention.metadata import AscendSFAMetadata
from vllm_ascend_sfa.attention.prefill import attend_by_plan
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, Planes
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.models import LayerSpec
from vllm_ascend_sfa.ops.attention import (
    SPARSE_ATTENTION,
    SPARSE_ATTENTION_C8,
)
from vllm_ascend_sfa.ops.dcp import ATTEND_TO_SHARD, MERGE_SHARDS
from vllm_ascend_sfa.ops.dcp.message import Shard
from vllm_ascend_sfa.ops.operator import Operators
from vllm_ascend_sfa.ops.prolog import STORE_LATENT
from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.per_forward import shared_result
from vllm_ascend_sfa.stored_rows import gather_rows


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
        self._top_k = layer.model.top_k
        self.num_heads = num_heads
        self._scale = scale

    def dcp_workspace_bytes(self, max_context: int, max_decode_tokens: int) -> int:
        """What DCP allocates beyond the operators' own workspace."""
        return max(
            gather_workspace_bytes(self._layout, self.spec.format, max_context),
            exchange_workspace_bytes(
                self._layout.dcp_size, max_decode_tokens, self.num_heads, self._top_k
            ),
        )

    @property
    def takes_packed_query(self) -> bool:
        return self.spec.format.quantised or self._layout.dcp_size > 1

    def store(self, rows: torch.Tensor, slots: torch.Tensor, cache: Planes) -> None:
        weight, rope = torch.ones_like(rows[0, :LATENT_WIDTH]), Rope.of_position_zero(rows)
        self._ops[STORE_LATENT](rows, weight, 1.0, rope, slots, cache)

    def store_step(
        self, rows: torch.Tensor, weight: torch.Tensor, epsilon: float, rope: Rope
    ) -> None:
        """Norm, rotate and store this step's rows [T, 576], where no prolog does."""
        if (step := self.step_metadata()) is not None:
            if len(step.slots) > len(rows):
                rows, rope = gather_rows(rows, rope)
            self._ops[STORE_LATENT](rows, weight, epsilon, rope, step.slots, self.kv_cache)

    def forward(
        self, latent: torch.Tensor, rope: torch.Tensor, picks: torch.Tensor, reused: bool = False
    ) -> torch.Tensor:
        """Attend with latent [T, N, 512] and rope [T, N, 64].

        `reused` says that the picks are an earlier layer's, less any outside this one's window.
        """
        step = self.step_metadata()
        if step is None:
            return latent.new_zeros(latent.shape)

        if step.prefill is None:
            if self._layout.dcp_size > 1:
                return self._attend_in_shards(latent, rope, picks, step, reused)
            attend = self._ops[self._attention]
            return attend(latent, rope, self.kv_cache, picks, step.batch, self._scale)

        out = attend_by_plan(
            self._ops, step.prefill, latent, rope, self.kv_cache, picks, self._scale
        )
        if (decodes := step.split_decodes) is not None:
            spread = decodes.spread(latent, rope, picks)
            decodes.collect(self._attend_in_shards(*spread, step, reused), out)
        elif self._layout.dcp_size > 1 and step.num_decode_tokens:
            tokens = slice(step.num_decode_tokens)
            query = latent[tokens], rope[tokens]
            self._attend_in_shards(*query, picks[tokens], step, reused, out[tokens])
        return out

    def _attend_in_shards(
        self,
        latent: torch.Tensor,
        rope: torch.Tensor,
        picks: torch.Tensor,
        step: AscendSFAMetadata,
        reused: bool,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        def remembered(own_slots: Callable[[], torch.Tensor]) -> torch.Tensor:
            """Layers with one `step` have one block table."""
            if reused and self.window:
                return own_slots()  # not shared, since a later layer may see more
            return shared_result("shard slots", step, own_slots, renew=not reused)

        rank = get_dcp_group().rank_in_group
        shard = Shard(step.batch, rank, self._layout, self.num_heads, remembered)
        query = gather_heads(self._ops, latent, rope)
        message = self._ops[ATTEND_TO_SHARD](*query, self.kv_cache, picks, shard, self._scale)
        return self._ops[MERGE_SHARDS](exchange(message), out)
